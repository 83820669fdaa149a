"""The examples and the frameworks. Most tests run on the host, and again on a GPU."""
