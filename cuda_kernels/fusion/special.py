"""The functions that NumPy lacks. Each is a primitive within `fuse`, and an op outside it."""

from typing import Any

from .function import Fused


class Special(Fused):
    """It takes numbers too, so that a function which fuses also runs as it is."""

    def __call__(self, x: Any, **options: Any) -> Any:  # type: ignore[override]
        import numpy as np

        from .primitives import stage_of

        if isinstance(x, int | float | np.generic) and not options:
            with np.errstate(all="ignore"):
                return float(stage_of(self.__name__, "float64").reference(x=np.float64(x)))
        return super().__call__(x, **options)

    def __reduce__(self) -> Any:
        return self.__name__


def _apply(name: str, x: Any) -> Any:
    from .arrays import elementwise, result

    return result(elementwise(name, x))


@Special
def erf(x: Any) -> Any:
    """The error function of each element."""
    return _apply("erf", x)


@Special
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))` of each element."""
    return _apply("sigmoid", x)


@Special
def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)` of each element."""
    return _apply("rsqrt", x)
