"""One folder for each family of ops: contract header, kernels, plan and reference."""
