"""The project that `cuda-kernels new` writes, and edits of it."""

import subprocess
import sys

from cuda_kernels.author import starting


def edit(file, old, new):
    text = file.read_text("utf-8")
    assert old in text, f"{file.name} has no {old!r}"
    file.write_text(text.replace(old, new, 1), "utf-8")


def starter(parent, small=True):
    """In a path with a space and a letter beyond ASCII. If `small`, it is quick to build."""
    folder = parent / "my kérnels" / "unit_rows"
    starting.create(folder)
    if small:
        edit(folder / "definition.py", "rows: int = 16384", "rows: int = 64")
        edit(folder / "definition.py", "    space=", '    dtypes=["bfloat16"],\n    space=')
    return folder


def use_plan(folder):
    """Take the op's plan from a `plan.py` in the folder."""
    edit(folder / "definition.py", "import reference", "import plan, reference")
    edit(folder / "definition.py", "plan=_plan", "plan=plan.unit_rows")


def run(*arguments, status=0, **options):
    """Run Python with these arguments, and return all that it prints."""
    command = [sys.executable, "-P", *map(str, arguments)]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def command(*arguments, **options):
    return run("-m", "cuda_kernels", *arguments, **options)
