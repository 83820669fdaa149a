"""Fused functions, epilogues and score functions beside their peers."""
