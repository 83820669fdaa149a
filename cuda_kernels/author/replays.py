"""Replay files: a trial that failed, with the bytes of its arrays."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..core import dtypes
from ..core.errors import FormatError
from ..core.formats import Format
from ..core.gpus import Card
from . import subjects
from .trials import Setup, Trial

LIMIT = 2 << 30


@dataclass(frozen=True)
class Manifest:
    target: str
    op: str
    setup: Setup
    card: str
    source: str  # the hash of the kernel that failed
    fault: str
    sanitizer: str | None = None  # the tool that found it

    def __post_init__(self) -> None:
        for name, each in self.setup.layouts.items():
            valid = each.dtype in dtypes.NAMES and len(each.shape) == len(each.strides)
            if not valid or min(each.shape, default=0) < 0 or not 0 <= each.misalignment < 16:
                raise ValueError(f"{name} has an impossible layout")
            if each.is_number or max(each.nbytes, each.extent[1] - each.extent[0]) > LIMIT:
                raise ValueError(f"{name} is no array of up to {LIMIT >> 20} MiB")
        if self.sanitizer not in (None, "memcheck", "racecheck"):
            raise ValueError(f"{self.sanitizer!r} is no sanitizer")


FORMAT = Format("replay file", 1, Manifest, LIMIT)


def write(folder: Path, trial: Trial, gpu: Card, fault: str, sanitizer: str | None = None) -> Path:
    subject, setup, plan = trial.subject, trial.setup, trial.plan(gpu)
    words = [
        subject.name,
        plan.regime,
        setup.title,
        *map(str, setup.tuning.values()),
        sanitizer or "",
    ]
    stem = "-".join(re.findall(r"\w+", " ".join(words).replace("=", ""), re.ASCII))
    path = folder / f"{stem[:200]}.replay"
    manifest = Manifest(
        subject.target, subject.name, setup, gpu.name, plan.source_hash, fault, sanitizer
    )
    FORMAT.write_archive(path, manifest, {name: a.tobytes() for name, a in trial.values.items()})
    return path


def read(path: Path, target: str | None = None) -> tuple[Manifest, Trial]:
    """`target` says where the op is, if it has moved."""
    manifest, _ = FORMAT.read_archive(path, ())
    manifest = replace(manifest, target=target or manifest.target)
    (subject,), setup = subjects.find(manifest.target, manifest.op), manifest.setup
    contract = subject.operation.contract
    known = {each.name for each in contract.operands} | {each.name for each in contract.scalars}
    used = {*setup.layouts, *setup.scalars}
    fits = used <= known and all(each.name in setup.scalars for each in contract.scalars)
    if not fits or not {*setup.in_place.values()} <= setup.layouts.keys():
        raise FormatError(path, f"has other arguments than {manifest.op} now takes")
    inputs = {n: a for n, a in setup.layouts.items() if n in subject.operation.input_names}
    members, values = FORMAT.read_archive(path, inputs)[1], {}
    for name, layout in inputs.items():
        if len(members.get(name, b"")) != layout.nbytes:
            raise FormatError(path, f"is damaged: it lacks the elements of {name}")
        flat = np.frombuffer(members.get(name, b""), dtypes.numpy_dtype(layout.dtype))
        values[name] = flat.reshape(layout.shape)
    return manifest, Trial(subject, setup, values)
