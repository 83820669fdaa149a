"""What the row ops' cases share."""

from functools import partial

from ...core.cases import cases

ROWS, WIDTH = 16384, 4096
EDGES = {"rows": (5, 1, 133, 300), "n": (1000, 1, 2, 33, 256, 257, 4099, 16384, 16392, 50257)}
SPACE = {
    "packs": (None, 1, 2, 3, 4, 5, 6, 8),
    "threads": (None, 64, 256),
    "cluster": (None, 2, 4, 8, 16),
    "frugal": (None, 0, 1),
    "ahead": (None, 0, 2, 8),
}
NOISE = 0.25  # a bound is for the worst element, and the others stay well inside it
row_cases = partial(cases, edges=EDGES, space=SPACE, noise=NOISE)
