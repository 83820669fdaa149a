"""Benchmarks; `python -m benchmarks` runs those that the docs quote."""
