"""Follow docs/tutorial.md as it is written, in a new folder and a new environment.

The environment gets the given wheel, and links to what that and CuPy require in the present one. So
it needs no network, and has no torch.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path

import cuda_kernels as ck

from . import record

INSTALLED = "cuda-fused-kernels"


def link_requirements(site: Path) -> None:
    cupy = metadata.packages_distributions()["cupy"][0]
    wanted = [f"{INSTALLED}[cu{ck.runtime.MAJOR},author]", cupy, "pip"]
    for found in (each for name in wanted for each in record.required(name)):
        tops = {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}
        for top in tops if found.name.replace("_", "-") != INSTALLED else ():
            if not (site / top).is_symlink():
                (site / top).symlink_to(str(found.locate_file(top)))


def as_shell(kind: str, text: str) -> str:
    if kind == "python":
        return f"python - <<'END'\n{text}END\n"
    if kind == "sh":
        return text
    edits = ""
    for file, lines in re.findall(r"^--- (\S+)\n((?:(?!---).*\n)*)", text, re.MULTILINE):
        for old, new, kept in re.findall(r"((?:-.*\n)*)((?:\+.*\n)+)((?: .*\n)*)", lines):
            old, new = (re.sub("(?m)^.", "", each + kept).rstrip("\n") for each in (old, new))
            edits += f"text = open({file!r}).read(); assert {old!r} in text\n"
            edits += f"with open({file!r}, 'w') as f: f.write(text.replace({old!r}, {new!r}))\n"
    return as_shell("python", edits)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tutorial", description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel.resolve()
    page = (record.ROOT / "docs/tutorial.md").read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    script = "".join(as_shell(*block) for block in blocks)
    script = script.replace("/path/to/checkout[cu13", f"{wheel}[cu{ck.runtime.MAJOR}")
    with tempfile.TemporaryDirectory(prefix="a folder ") as scratch:
        home = Path(scratch, "environment")
        venv.create(home)
        link_requirements(Path(sysconfig.get_path("purelib", "venv", {"base": home})))
        settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        settings |= {
            "PATH": f"{home}/bin:{settings['PATH']}",
            "PIP_NO_INDEX": "1",
            "PIP_QUIET": "1",
        }
        settings["CUDA_KERNELS_CACHE"] = f"{scratch}/cache"
        script = 'pip() { python -m pip "$@"; }\n' + script
        with subprocess.Popen(
            ["bash", "-ec", script], cwd=scratch, env=settings, stdout=subprocess.PIPE, text=True
        ) as shell:
            for line in shell.stdout or ():
                print(line.replace(f"{scratch}/", ""), end="", flush=True)
        return shell.returncode


if __name__ == "__main__":
    sys.exit(main())
