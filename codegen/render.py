"""Expand the templates into sealed files, in memory."""

from collections.abc import Mapping
from pathlib import Path

import jinja2

from . import contracts, describe, driver, seal
from .errors import SourceError
from .model import Op


def read_ops(root: Path) -> list[Op]:
    ops: dict[str, Op] = {}
    for header in seal.contract_headers(root):
        for op in contracts.read(header, root / "cuda_kernels/include"):
            if op.name in ops:
                line = header.read_text().partition(f'"{op.name}"')[0].count("\n") + 1
                raise SourceError(header, line, f"{op.name} is declared twice")
            ops[op.name] = op
    return list(ops.values())


def render(root: Path, headers: Mapping[int, Path]) -> dict[Path, bytes]:
    """Return every generated file by its path from `root`; `headers` has each major's folder."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(seal.TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["repr"] = repr
    ops = read_ops(root)
    structs = {struct.name: struct for op in ops for struct in op.struct.nested()}
    inputs = seal.project_inputs(root)

    def expand(path: Path, **more: object) -> str:
        template = environment.get_template(f"{path.name}.in")
        return template.render(ops=ops, structs=structs.values(), describe=describe, **more)

    files = {seal.API_PAGE: seal.apply(seal.API_PAGE, expand(seal.API_PAGE), "any", inputs)}
    for major in seal.MAJORS:
        api = driver.read(major, headers[major])
        for path in seal.package_files(major):
            body = expand(path, major=major, driver=api)
            files[path] = seal.apply(path, body, api.toolkit, {**api.inputs, **inputs})
    return files
