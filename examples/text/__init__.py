"""Text generation: model families, their weights, and continuous batching."""
