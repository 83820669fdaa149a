"""Row ops of any width and layout, beside a copy of their bytes."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cuda_kernels as ck

from .harness import Arrays, copy_of
from .models import draw_count, draw_model

OPS = ("rms_norm", "layer_norm", "softmax", "gelu")
LAYOUTS = ("contiguous", "contiguous", "contiguous", "sliced", "transposed")
ON_CHIP = 1 << 18  # elements; a wider row that is reduced must be read twice


@dataclass(frozen=True)
class Rows:
    op: str
    layout: str
    rows: int
    width: int

    @property
    def name(self) -> str:
        return f"{self.op} {self.rows}x{self.width}, {self.layout}"

    def arguments(self, new: Arrays) -> dict[str, Any]:
        if self.layout == "transposed":
            x = new(self.width, self.rows).T
        else:
            x = new(self.rows, self.width * (2 if self.layout == "sliced" else 1))[:, : self.width]
        return {"x": x, "out": new(self.rows, self.width, written=True)}

    def contenders(self) -> tuple[Callable[..., Any], dict[str, Callable[..., Any]]]:
        passes = 3 if self.width > ON_CHIP and self.op != "gelu" else 2
        moved = 2 * passes * self.rows * self.width
        return getattr(ck, self.op), {"copy": lambda x, out: copy_of(moved, x)}


def draws(rng: random.Random) -> Iterator[Rows]:
    """From 32 to 512 MB. Half the widths are models', and half log-uniform up to 16M."""
    while True:
        model = draw_model(rng)
        known = [n for n in (model.width, model.hidden, model.dim, model.outputs) if n]
        width = rng.choice([rng.choice(known), draw_count(rng, 1 << 24)])
        elements = 2 ** rng.uniform(23, 27)
        yield Rows(rng.choice(OPS), rng.choice(LAYOUTS), math.ceil(elements / width), width)
