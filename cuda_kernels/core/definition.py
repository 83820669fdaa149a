"""An op's definition: all that its contract header cannot say."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import Any, NamedTuple

from .cases import Cases
from .contract import Binding, Call
from .plan import Plan, Target


class Work(NamedTuple):
    touched: Mapping[str, float]  # the bytes used, of each array that a call uses only in part
    flops: int = 0  # on tensor cores, if the plan's launches do not say


# Its second argument reads an integer input back from the device, by name.
Estimate = Callable[[Call, Callable[[str], Any]], Work]


class Unimported:
    """Stands for a family's `fused.py`, so that a plain call need not import the tracer."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **named: getattr(import_module(self._module), name)(*args, **named)


@dataclass(frozen=True)
class Definition:
    """A family's `definition.py` has one of these under the name of each op of its contract.

    Calls, `fuse`, JAX, torch, `check`, `bench`, `tune` and `build` all work from it.

    Parameters
    ----------
    plan
        Chooses the launches for a checked call. It runs once for each new signature.
    reference
        The op in NumPy, in float64 and unrounded, taking its arguments by name.
    cases
        The arguments to check, time and tune it on, and its error limits.
    check
        Checks what the contract cannot express. It must take every input of the binding.
    fused
        The op as a function that `fuse` can trace, taking its arguments by name, as `reference`
        does. Without it the op cannot be fused.
    specialize
        Built-in ops that take functions only: given the `Operation`, those and the number of their
        further arguments, it makes the operation that has them built in.
    static
        Named axes whose size `check` must know, so `torch.compile` traces each value anew.
    draws
        For an op with a generator: whether a call with these inputs uses it.
    backward
        The name of the op of the same contract that gives its gradients. That one takes, by name,
        any of this op's arguments and results, and `d<result>` for a result's gradient. It returns
        `d<input>`. Without it, the gradients are derived from `fused`.
    forward_only
        The optional inputs that the `backward` op does not allow for. With one it has no gradient.
    parallel
        The axes along which its work is independent, so that `vmap` is one launch and JAX keeps
        arrays sharded: "..." for the leading ones, or names that are cut together. It may be a
        function of the op's options. Without it they are found from `fused`.
    autocast
        The inputs that take the dtype of `torch.autocast`. Within it, any other float16 or
        bfloat16 ones do too.
    precompiled
        Built-in ops only: the sizes of its cases that a precompiled wheel carries at each width.
    work
        Built-in ops only: for `profile`, where a call does not just read or write each array once.
    """

    plan: Callable[[Call, Target], Plan]
    reference: Callable[..., Any]
    cases: Cases | None = None
    _: KW_ONLY
    check: Callable[[Binding], None] = Binding.take_inputs
    fused: Callable[..., Any] | None = None
    specialize: Callable[..., Any] | None = None
    static: tuple[str, ...] = ()
    draws: Callable[[Mapping[str, Any]], bool] = lambda inputs: True
    backward: str | None = None
    forward_only: tuple[str, ...] = ()
    parallel: tuple[str, ...] | Callable[[Mapping[str, Any]], tuple[str, ...]] | None = None
    autocast: tuple[str, ...] = ()
    precompiled: Mapping[str, int] | None = None
    work: Estimate | None = None
