"""Where the modules of release 0.1 are now. Programs, projects and built wheels import them."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ROOT = __name__.rpartition(".")[0]
_FAMILIES = "activation attention cache cast embedding hadamard linear merge norm quantize rope "
_FAMILIES += "sample softmax"
# An old module, and the one that it now is.
MODULES = {
    **{
        name: f"core.{name}"
        for name in (
            "contract",
            "dtypes",
            "errors",
            "families",
            "formats",
            "layout",
            "params",
            "plan",
            "typing",
        )
    },
    **{name: f"runtime.{name}" for name in ("array", "bindings", "machine", "results")},
    **{
        name: f"dispatch.{name}"
        for name in ("deferred", "exported", "launching", "overrides", "tuning")
    },
    **{name: f"author.{name}" for name in ("cli", "hub", "loading", "projects")},
    **{
        f"rows{name}": f"engines.rows{name}"
        for name in ("", ".arrays", ".cases", ".job", ".planner", ".regimes")
    },
    "cards": "core.gpus",
    "author.declaration": "core.cases",
    "build.units": "core.units",
    "ops.attention.heads": "engines.attention.heads",
    "ops.attention.tiles": "engines.attention.tiles",
    "ops.common": "author.precompiling",
    "ops.linear.matrices": "engines.gemm.matrices",
    "ops.linear.tiles": "engines.gemm.tiles",
    "ops.sample.generator": "runtime.generator",
    "ops.simple": "engines.simple",
}
# An old module that was split, and where else its names are than in its family's definitions.
PARTS = {
    **{f"ops.{family}.{part}": () for family in _FAMILIES.split() for part in ("plan", "cases")},
    "ops.attention.plan": ("engines.attention.planner",),
    "ops.attention.cases": ("ops.attention.errors",),
    "ops.linear.plan": ("engines.gemm.planner",),
    "ops.linear.cases": ("ops.linear.errors",),
}
# A name that left a module that is still there, and its module now.
NAMES = {
    "dispatch.Operation": "dispatch.operation",
    "dispatch.Prepared": "dispatch.prepared",
    "dispatch.named": "dispatch.registry",
    "dispatch.spread_out": "dispatch.operation",
    "dispatch.target_of": "dispatch.operation",
    "fusion.values.arithmetic": "fusion.primitives",
}


def _import(name: str) -> ModuleType:
    return import_module(f"{_ROOT}.{name}")


def _gathered(old: str) -> dict[str, Any]:
    """A `plan.py` or a `cases.py` had something under the name of each op."""
    family, _, part = old.rpartition(".")
    modules = map(_import, (*PARTS[old], f"{family}.definition"))
    names = {k: v for module in modules for k, v in vars(module).items() if not k.startswith("_")}
    for op, definition in [*names.items()]:
        if isinstance(definition, _import("core.definition").Definition):
            names |= {op: getattr(definition, part), f"check_{op}": definition.check}
    return names


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        old = name.removeprefix(f"{_ROOT}.")
        known = old != name and (old in MODULES or old in PARTS)
        return ModuleSpec(name, self) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(f"{_ROOT}.")
        if old in MODULES:
            sys.modules[module.__name__] = _import(MODULES[old])
        else:
            vars(module).update(_gathered(old))


# First, since the usual finder would load `rows.job` a second time, from the folder of `rows`.
sys.meta_path.insert(0, _Finder())


def attributes(module: str) -> Callable[[str], Any]:
    """Make a module's `__getattr__`, for the submodules and names that it once had."""

    def find(name: str) -> Any:
        old = f"{module}.{name}".removeprefix(f"{_ROOT}.")
        if old in MODULES or old in PARTS:
            return _import(old)
        if old not in NAMES:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(_import(NAMES[old]), name)

    return find
