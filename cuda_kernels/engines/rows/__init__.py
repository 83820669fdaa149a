"""The host side of the row engine, whose device side is `include/ck/row/`."""
