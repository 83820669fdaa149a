"""Backward passes beside their peers."""
