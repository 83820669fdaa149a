"""The build helper: find NVRTC, compile, cache, pack."""
