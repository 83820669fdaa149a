"""`python -m codegen`: regenerate the sealed files, or check them."""

import argparse
import sys
from pathlib import Path

from . import driver, seal
from .errors import SourceError
from .render import render


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m codegen", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a difference")
    parser.add_argument("--root", type=Path, default=seal.ROOT, help="the checkout to work on")
    for major in seal.MAJORS:
        about = f"folder of CUDA {major}'s headers (default: the pinned wheel's)"
        parser.add_argument(f"--cuda{major}", type=Path, metavar="DIR", help=about)
    options = parser.parse_args(argv)
    root = options.root.resolve()

    try:
        headers = {m: getattr(options, f"cuda{m}") or driver.find_headers(m) for m in seal.MAJORS}
        files = render(root, headers)
    except SourceError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    changed = [
        path
        for path, content in files.items()
        if not (root / path).is_file() or (root / path).read_bytes() != content
    ]
    strays = seal.strays(root)
    for path in changed:
        if options.check:
            problem = seal.fault(root, path) or "differs from what the generator writes"
            print(f"{path} {problem}", file=sys.stderr)
        else:
            (root / path).parent.mkdir(exist_ok=True)
            (root / path).write_bytes(files[path])
            print(path)
    for path in strays:
        print(f"{path} is not a generated file; move or delete it", file=sys.stderr)
    if not changed and not strays:
        print(f"All {len(files)} generated files are current.")
    return 1 if strays or (changed and options.check) else 0


if __name__ == "__main__":
    sys.exit(main())
