"""Read one major's `cuda.h` and `cudaTypedefs.h` into a model of the listed driver API."""

import re
import tomllib
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from clang.cindex import Cursor, CursorKind, Type, TypeKind

from .errors import SourceError
from .parsing import error_at, parse
from .seal import digest

SYMBOLS = Path(__file__).with_name("driver.toml")
HEADERS = ("cuda.h", "cudaTypedefs.h")
_WHEELS = {
    12: ("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/include"),
    13: ("nvidia-cuda-runtime", "nvidia/cu13/include"),
}


@dataclass(frozen=True)
class Function:
    name: str
    version: int  # the toolkit that introduced this signature
    declarations: list[str]  # of every argument, in Cython's syntax
    taken: list[str]  # those of the wrapper
    passed: list[str]  # to the driver: a name, or NULL
    tolerate: list[str]


@dataclass(frozen=True)
class Record:
    keyword: str
    name: str
    size: int
    fields: list[str]


@dataclass
class Driver:
    toolkit: str
    inputs: dict[str, str]
    enums: dict[str, dict[str, int]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)  # each after those it contains
    functions: list[Function] = field(default_factory=list)


def find_headers(major: int) -> Path:
    wheel, folder = _WHEELS[major]
    try:
        return Path(str(metadata.distribution(wheel).locate_file(folder)))
    except metadata.PackageNotFoundError:
        fix = "install the `codegen` dependency group of pyproject.toml"
        raise SourceError(f"{folder}/cuda.h", 1, f"{wheel} is not installed; {fix}") from None


def read(major: int, folder: Path, symbols: Path = SYMBOLS) -> Driver:
    """Model the functions that `symbols` lists, with every type they reach."""
    for name in HEADERS:
        if not (folder / name).is_file():
            raise SourceError(folder / name, 1, "no such header")
    listed = tomllib.loads(symbols.read_text())
    declared = _declarations(folder, list(listed["functions"]))

    version = next(declared["probe_version"].get_children()).enum_value
    toolkit = f"{version // 1000}.{version % 1000 // 10}"
    if version // 1000 != major:
        line = _line_of(folder / "cuda.h", "#define CUDA_VERSION")
        raise SourceError(folder / "cuda.h", line, f"this is CUDA {toolkit}, not CUDA {major}")
    driver = Driver(toolkit, {name: digest((folder / name).read_bytes()) for name in HEADERS})

    def lookup(name: str, symbol: str) -> Cursor:
        if symbol not in declared:
            message = f"{name} is not declared in {folder / 'cuda.h'}"
            raise SourceError(symbols, _line_of(symbols, f"{name} "), message)
        return declared[symbol]

    _declare(driver, lookup("CUresult", "CUresult").type, "")
    for name in listed["enums"]:
        _declare(driver, lookup(name, name).type, "")
    for name, options in listed["functions"].items():
        symbol = next(declared[f"probe_{name}"].get_children()).spelling.strip('"')
        driver.functions.append(_function(driver, name, lookup(name, symbol), options, declared))
    return driver


def _line_of(file: Path, start: str) -> int:
    lines = file.read_text(errors="replace").splitlines()
    return next((number for number, line in enumerate(lines, 1) if line.startswith(start)), 1)


def _declarations(folder: Path, functions: list[str]) -> dict[str, Cursor]:
    """Parse the headers, with probes that show what `cuda.h`'s macros make of each name."""
    probes = [
        '#include "cuda.h"',
        '#include "cudaTypedefs.h"',
        "#define QUOTE(name) #name",
        "#define EXPAND(name) QUOTE(name)",
        "enum probe_version { version = CUDA_VERSION };",
        *(f"const char probe_{name}[] = EXPAND({name});" for name in functions),
    ]
    unit = parse(Path("probes.c"), [f"-I{folder}"], text={"probes.c": "\n".join(probes)})
    return {cursor.spelling: cursor for cursor in unit.cursor.get_children()}


def _function(
    driver: Driver, name: str, cursor: Cursor, options: dict[str, Any], declared: dict[str, Cursor]
) -> Function:
    signature = cursor.type.get_canonical()
    versions = [
        int(match[1])
        for spelling, typedef in declared.items()
        if (match := re.fullmatch(rf"PFN_{name}_v(\d+)", spelling))
        and typedef.underlying_typedef_type.get_pointee().get_canonical() == signature
    ]
    if not versions:
        raise error_at(cursor, f"cudaTypedefs.h has no PFN_{name} with this signature")
    # A revision may keep its signature. cuda.h shows that it wants the newer one by renaming it.
    version = min(versions) if cursor.spelling == name else max(versions)

    arguments = list(cursor.get_arguments())
    omitted = [each for each in arguments if each.spelling in options.get("omit", ())]
    if any(each.type.kind != TypeKind.POINTER for each in omitted):
        raise error_at(cursor, f"{name} has an omitted argument that is no pointer")
    declarations = [_declare(driver, each.type, each.spelling) for each in arguments]
    return Function(
        name,
        version,
        declarations,
        [text for text, each in zip(declarations, arguments, strict=True) if each not in omitted],
        ["NULL" if each in omitted else each.spelling for each in arguments],
        options.get("tolerate", []),
    )


def _declare(driver: Driver, type: Type, name: str, unnamed: str = "") -> str:
    """Spell a declaration of `name` in Cython, and add the types it needs to the model.

    `unnamed` is what to call the type if the header gives it no name.
    """
    if type.kind == TypeKind.POINTER:
        return _declare(driver, type.get_pointee(), f"*{name}", unnamed)
    if type.kind == TypeKind.CONSTANTARRAY:
        return _declare(driver, type.element_type, f"{name}[{type.element_count}]", unnamed)
    const = "const " if type.is_const_qualified() else ""
    spelling = type.spelling.removeprefix("const ")
    canonical = type.get_canonical()
    definition = canonical.get_declaration()
    if definition.is_anonymous():
        spelling = unnamed

    if canonical.kind == TypeKind.ENUM:
        members = definition.get_children()
        driver.enums[spelling] = {member.spelling: member.enum_value for member in members}
    elif canonical.kind == TypeKind.RECORD:
        fields = [
            _declare(driver, member.type, member.spelling, f"{spelling}_{member.spelling}")
            for member in canonical.get_fields()
        ]
        keyword = "union" if definition.kind == CursorKind.UNION_DECL else "struct"
        driver.records[spelling] = Record(keyword, spelling, canonical.get_size(), fields)
    elif canonical.kind == TypeKind.POINTER:
        target = canonical.get_pointee()
        if target.kind == TypeKind.FUNCTIONPROTO:
            taken = ", ".join(argument.spelling for argument in target.argument_types())
            result = target.get_result().spelling
            driver.aliases[spelling] = f"{result} (*{spelling})({taken}) noexcept nogil"
        else:
            driver.aliases[spelling] = f"void *{spelling}"  # an opaque handle
    elif spelling != "size_t" and type.get_declaration().kind == CursorKind.TYPEDEF_DECL:
        driver.aliases[spelling] = f"{canonical.spelling.removeprefix('const ')} {spelling}"
    return f"{const}{spelling} {name}"
