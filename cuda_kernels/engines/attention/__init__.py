"""The attention engine: a kernel for each regime, around one online softmax."""
