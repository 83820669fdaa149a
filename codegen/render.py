"""Expand the templates into sealed files, in memory."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jinja2

from . import contracts, describe, driver, seal, sizes
from .errors import SourceError
from .model import Op

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(seal.TEMPLATES),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters["repr"] = repr


def read_ops(headers: Iterable[Path], include: Path) -> list[Op]:
    ops: dict[str, Op] = {}
    for header in headers:
        for op in contracts.read(header, include):
            if op.name in ops:
                line = header.read_bytes().rpartition(f'"{op.name}"'.encode())[0].count(b"\n") + 1
                raise SourceError(header, line, f"{op.name} is declared twice")
            ops[op.name] = op
    return list(ops.values())


def expand(name: str, ops: Sequence[Op], **more: object) -> str:
    structs = {struct.name: struct for op in ops for struct in op.struct.nested()}
    template = _ENVIRONMENT.get_template(f"{name}.in")
    return template.render(ops=ops, structs=structs.values(), describe=describe, **more)


def render(root: Path, headers: Mapping[int, Path]) -> dict[Path, bytes]:
    """Return every generated file by its path from `root`; `headers` has each major's folder."""
    ops = read_ops(seal.contract_headers(root), root / "cuda_kernels/include")
    inputs, page = seal.project_inputs(root), seal.API_PAGE
    files = {page: seal.apply(page, expand(page.name, ops), "any", inputs)}
    functions = [each for header in seal.size_headers(root) for each in sizes.read(header)]
    for major in seal.MAJORS:
        api = driver.read(major, headers[major])
        for path in seal.package_files(major):
            body = expand(path.name, ops, major=major, driver=api, runtime=".", sizes=functions)
            files[path] = seal.apply(path, body, api.toolkit, {**api.inputs, **inputs})
    return files


def render_project(
    ops: Sequence[Op], headers: Mapping[str, str], version: str, description: str
) -> dict[Path, bytes]:
    """Return the files of a user's package by their paths within it; `headers` has the texts."""
    inputs = {ascii(name)[1:-1]: seal.digest(text.encode()) for name, text in headers.items()}
    start = expand("project/__init__.py", ops, version=version, description=description)
    bodies = {("__init__.py", "any"): start, ("__init__.pyi", "any"): expand("ops.pyi", ops)}
    bodies["py.typed", "any"] = ""
    for major in map(str, seal.MAJORS):
        bodies[f"_cu{major}/__init__.py", major] = ""
        for name in ("contracts.py", "ops.pyx"):
            bodies[f"_cu{major}/{name}", major] = expand(name, ops, runtime=f"cuda_kernels_{major}")
    return {
        Path(name): seal.apply(Path(name), body, toolkit, inputs, "cuda-kernels build")
        for (name, toolkit), body in bodies.items()
    }
