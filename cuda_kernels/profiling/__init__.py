"""`profile`: what each op took on the GPU."""
