"""NVTX ranges around launches, for Nsight Systems and Nsight Compute."""

from contextlib import AbstractContextManager
from typing import Any

from ..core.errors import install_hint
from ..runtime.watching import watching


def nvtx_ranges() -> AbstractContextManager[None]:
    try:
        import nvtx
    except ImportError:
        raise ImportError(f"NVTX ranges need the package nvtx. {install_hint('profile')}") from None

    def around(work: Any) -> Any:
        name = "graph" if isinstance(work, list) else work.name
        return nvtx.annotate(name, domain="cuda_kernels")

    return watching(around)
