"""Plain data, with no CUDA: dtypes, layouts, GPU facts, contracts, plans and stored formats."""
