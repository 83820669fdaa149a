"""`fuse`: trace a function of row ops, and make one kernel of it."""
