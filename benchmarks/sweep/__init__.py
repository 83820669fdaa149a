"""Seeded shapes from real models, each timed beside its peer."""
