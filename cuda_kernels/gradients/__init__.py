"""Backward passes: for any op or fused function, one more op that gives its gradients."""
