"""The generator: read headers, build a model, render templates, seal the result."""
