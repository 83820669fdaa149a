"""What a record in `results/` says about where it was made, and of which sources."""

import datetime
import hashlib
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import cuda_kernels as ck
from cuda_kernels.build import nvrtc
from cuda_kernels.runtime import devices

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks/results"
TEST_STEPS = ("tests", "alone", "pipelines")  # together, every test that needs a GPU
STEPS = (*TEST_STEPS, "memcheck", "racecheck", "demo", "tutorial")
_SUFFIXES = (".py", ".pyx", ".pxd", ".cu", ".cuh", ".h", ".in")
_PACKAGES = ("cuda-bindings", "numpy", "cupy-cuda13x", "cupy-cuda12x", "numba-cuda", "jax", "torch")


def source_hash() -> str:
    """Hash all code of the three packages."""
    digest = hashlib.sha256()
    for file in sorted(ROOT.glob("cuda_kernels*/**/*")):
        if file.suffix in _SUFFIXES:
            digest.update(f"{file.relative_to(ROOT)}\n".encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def required(requirement: str) -> list[metadata.Distribution]:
    """An installed distribution, and all that it needs."""
    found: dict[str, metadata.Distribution] = {}

    def add(wanted: Requirement) -> None:
        one = found[canonicalize_name(wanted.name)] = metadata.distribution(wanted.name)
        for each in map(Requirement, one.requires or ()):
            extras = wanted.extras or {""}
            needed = not each.marker or any(each.marker.evaluate({"extra": e}) for e in extras)
            if needed and (each.extras or canonicalize_name(each.name) not in found):
                add(each)

    add(Requirement(requirement))
    return list(found.values())


def describe() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    installed = {
        each.name.replace("_", "-"): each.version for each in [*metadata.distributions()][::-1]
    }
    return {
        "date": datetime.date.today().isoformat(),
        "sources": source_hash(),
        "card": devices.describe(0).name,
        "driver": subprocess.check_output(query, text=True).split()[0],
        "major": ck.runtime.MAJOR,
        "nvrtc": nvrtc.find().version.split()[0],
        "python": sys.version.split()[0],
        "packages": {name: installed[name] for name in _PACKAGES if name in installed},
    }


def write(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(describe() | content, indent=1) + "\n")


def verdict(name: str) -> tuple[bool, str]:
    """Whether a record is of these sources, with all GPU tests and no failure; and why."""
    content, current = json.loads((RESULTS / name).read_text()), source_hash()
    where = f"benchmarks/results/{name}"
    if content["sources"] != current:
        return (
            False,
            f"{where} DOES NOT MATCH the sources: it is of {content['sources']}, not {current}",
        )
    steps = STEPS if name.startswith("gpu-tests") else ()
    failed = [step for step in steps if step in content and not content[step]["passed"]]
    missing = [step for step in steps if step not in content]
    text = f"{where} matches the sources"
    text += f", but {', '.join(failed)} FAILED" * bool(failed)
    text += f"; not run: {', '.join(missing)}" * bool(missing)
    return not failed and not set(missing) & set(TEST_STEPS), text


if __name__ == "__main__":
    verdicts = [verdict(file.name) for file in sorted(RESULTS.glob("*.json"))]
    print(*(text for _, text in verdicts), sep="\n")
    sys.exit(not all(good for good, _ in verdicts))
