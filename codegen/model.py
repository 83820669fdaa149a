"""What a contract header declares: ops, their arrays and their scalars."""

from dataclasses import dataclass

from .layouts import Struct

REQUIRED = ...  # the `default` of an argument that has none
TRACED = ("function", "arguments")  # kinds that reach the kernel as generated code and its operands
# What an op's error bound may be relative to.
ERROR_SIZES = {
    "element": "its size",
    "unit": "its size, or of 1 if that is larger",
    "row": "the largest size in its row",
    "terms": "the sum of its terms' sizes, and in proportion for more than 256 terms",
}


@dataclass(frozen=True)
class Array:
    name: str
    doc: str
    written: bool
    shape: tuple[str, ...]
    dtypes: tuple[str, ...]  # dtype names, and names of fields whose dtype is meant
    broadcast: bool = False
    optional: bool = False
    keyword: bool = False
    nullable: bool = False
    number: bool = False
    may_be: tuple[str, ...] = ()
    given: str | None = None
    changed: bool = False  # an input that is written too
    generator: bool = False
    packed: bool = False
    when: str | None = None
    min: float | None = None
    max: float | None = None
    preset: float | None = None  # the default of one that may be a number

    @property
    def may_be_none(self) -> bool:
        return self.optional or self.nullable

    @property
    def default(self) -> object:
        return self.preset if self.optional or self.preset is not None else REQUIRED


@dataclass(frozen=True)
class Scalar:
    name: str
    doc: str
    kind: str  # real, integer, flag, choice, dtype or size; or one of TRACED
    default: object = REQUIRED
    keyword: bool = True
    min: float | None = None
    choices: tuple[str, ...] = ()
    needs: str | None = None
    warns: bool = False
    function: bool = False  # a choice that may be the caller's function

    @property
    def encoded(self) -> tuple[str | None, ...]:
        """The choices, by the number that stands for each."""
        return (*self.choices, None) if self.choices and self.default is None else self.choices


@dataclass(frozen=True)
class Op:
    name: str
    family: str
    doc: str
    error: float | None
    error_of: str
    fields: tuple[Array | Scalar, ...]
    struct: Struct

    @property
    def arguments(self) -> list[Array | Scalar]:
        """The caller's arguments, in the order of the signature."""
        taken = [field for field in self.fields if field not in self.outputs]
        return sorted(taken, key=lambda field: field.keyword)

    @property
    def inputs(self) -> list[Array]:
        return [field for field in self.fields if isinstance(field, Array) and not field.written]

    @property
    def outputs(self) -> list[Array]:
        return [field for field in self.fields if isinstance(field, Array) and field.written]

    @property
    def scalars(self) -> list[Scalar]:
        return [f for f in self.fields if isinstance(f, Scalar) and f.kind not in TRACED]

    def parts(self, weight: Array) -> list[str]:
        """The inputs that take the arrays of a `QuantizedWeight`, after its codes."""
        names = (f"{weight.name}_{each}" for each in ("scale", "zero", "order"))
        return [name for name in names if any(name == each.name for each in self.inputs)]

    @property
    def traced(self) -> list[Scalar]:
        """The caller's functions, and then the arguments for those."""
        return [f for f in self.fields if isinstance(f, Scalar) and f.kind in TRACED]
