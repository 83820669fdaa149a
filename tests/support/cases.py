"""The row ops' cases, from their definitions, with a width for each regime."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import cuda_kernels as ck
from cuda_kernels.core import gpus
from cuda_kernels.core.cases import Data
from cuda_kernels.core.plan import UnknownRegime
from cuda_kernels.dispatch.registry import named
from cuda_kernels.engines.rows.cases import SPACE

# Both majors compile for Hopper, and they share out the other GPUs that have code of their own.
_SHARES = {12: ("sm_75", "sm_90a", "sm_120"), 13: ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100")}
ARCHS = [arch for arch in gpus.TYPICAL if arch in _SHARES[ck.runtime.MAJOR]]
REDUCING = {"narrow": 80, "ordinary": 1552, "few_rows": 1552, "wide": 20016, "general": 20016}
_WIDTHS = REDUCING | {"tiled": 1552}


def split(op, arguments):
    """Keyword arguments as (args, kwargs), with all that may be positional among the first."""
    bound = inspect.signature(op).bind(**arguments)
    return bound.args, bound.kwargs


def variants():
    """Each op with the name and the settings of each of its variants, the plain one first."""
    for name in ck.runtime.ops.__all__:
        cases = named(name).definition.cases
        yield getattr(ck, name), cases, name, {}
        yield from ((getattr(ck, name), cases, f"{name}-{k}", v) for k, v in cases.variants.items())


@dataclass(frozen=True, eq=False)
class Case:
    op: Callable
    make: Callable
    name: str
    settings: dict

    def _made(self, rows, width, dtype):
        return split(self.op, self.make(Data(dtype), rows=rows, n=width, **self.settings))

    def _plan(self, width, regime=None):
        args, kwargs = self._made(2, width, "bfloat16")
        with ck.force(regime, like="sm_90a"):
            return ck.explain(self.op, *args, **kwargs)

    @cache  # noqa: B019
    def fit(self, width):
        """The width, if the op takes it, or else a round one near it that it does."""
        rounded = {odd << power for odd in range(1, 8, 2) for power in range(16)}
        for each in (width, width + 1, *sorted((n for n in rounded if n < width), reverse=True)):
            try:
                self._plan(each)
            except ValueError:
                continue
            return each

    def arguments(self, shape, dtype):
        return self._made(tuple(shape[:-1]), self.fit(shape[-1]), dtype)

    @property
    def regimes(self):
        """A width for each, with the ragged form of each if the op takes such widths."""
        try:
            self._plan(self.fit(1552), "?")
        except UnknownRegime as error:
            widths = {regime: _WIDTHS[regime] for regime in error.args[2]}
        ragged = {f"{r}_ragged": n + 6 for r, n in widths.items() if self.fit(n + 6) == n + 6}
        return widths | ragged


CASES = [Case(op, cases.make, *rest) for op, cases, *rest in variants() if cases.space is SPACE]
BY_NAME = {case.name: case for case in CASES}
REGIMES = [(case, regime, width) for case in CASES for regime, width in case.regimes.items()]
