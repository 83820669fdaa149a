"""The LTX-Video transformer."""
