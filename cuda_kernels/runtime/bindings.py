"""The way to the driver: `cuda-bindings`, imported at the first device call."""

from functools import cache
from typing import Any

from ..core.errors import CudaError, install_hint

OLDEST_DRIVER = {12: 525, 13: 580}


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@cache
def _driver(major: int) -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise CudaError(
            f"Device arrays need cuda-bindings ({error}). {install_hint('cu13')} With a driver "
            f"older than {OLDEST_DRIVER[13]}, use the extra cu12."
        ) from None
    if major != driver.CUDA_VERSION // 1000:
        raise CudaError(
            f"cuda-bindings is for CUDA {version_text(driver.CUDA_VERSION)}, but CUDA {major} was "
            f"chosen at import. {install_hint(f'cu{major}')} Then restart Python."
        )
    try:
        status, version = driver.cuDriverGetVersion()
    except Exception as error:  # which type depends on the version of cuda-bindings
        raise CudaError(
            f"The NVIDIA driver's libcuda.so.1 did not load ({str(error).splitlines()[0]}). "
            f"Install driver {OLDEST_DRIVER[major]} or later; in a container, pass the GPU in."
        ) from None
    if status or version < 1000 * major:
        other = f" Or use CUDA 12. {install_hint('cu12')}" if version // 1000 == 12 else ""
        raise CudaError(
            f"The NVIDIA driver supports CUDA {version_text(version or 0)}, and CUDA {major} is in "
            f"use. Install driver {OLDEST_DRIVER[major]} or later.{other}"
        )
    return driver


def entry_point(name: bytes, version: int, major: int) -> int:
    """Return the address of a driver function, with the signature that it had in `version`."""
    status, address, _ = _driver(major).cuGetProcAddress(name, version, 0)
    if status or not address:
        raise CudaError(
            f"The NVIDIA driver lacks {name.decode()} of CUDA {version_text(version)}; "
            "install a newer driver."
        )
    return int(address)
