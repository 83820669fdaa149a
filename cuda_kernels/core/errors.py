"""The errors that are ours. Bad arguments raise TypeError or ValueError."""

import sys
import warnings
from os import PathLike

_NEW_PROCESS = "The context is lost; start a new process."
_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "No GPU is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_STUB_LIBRARY": "libcuda is the toolkit's stub; install the NVIDIA driver.",
    "CUDA_ERROR_NOT_INITIALIZED": (
        "A process forked after its parent used CUDA cannot use it; start it with 'spawn'."
    ),
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "Reboot, or reinstall the NVIDIA driver.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Drop some arrays, or empty other libraries' memory pools.",
    "CUDA_ERROR_ILLEGAL_ADDRESS": _NEW_PROCESS,
    "CUDA_ERROR_LAUNCH_FAILED": _NEW_PROCESS,
    "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT": "Pass the capturing stream as stream=.",
}


class CudaError(RuntimeError):
    """The driver refused a call or is missing. `status` is its `CUresult`, if it gave one."""

    status: int | None = None


class CompileError(RuntimeError):
    """A kernel did not compile, or there is no NVRTC to compile it."""


class FormatError(ValueError):
    """A project's file, a pack, a tuning table or a replay file cannot be used."""

    def __init__(self, file: str | PathLike[str], cause: str) -> None:
        super().__init__(file, cause)

    def __str__(self) -> str:
        return "{} {}".format(*self.args)


class ArgumentWarning(UserWarning):
    """A call is valid, but an argument probably does not do what was meant."""


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    package, frame, level = __name__.rsplit(".", 2)[0], sys._getframe(), 1
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ArgumentWarning, level)


def unknown_keyword(op: str, keyword: str) -> TypeError:
    advice = "; rows lie along the last axis, so leave it out, or pass a transposed view"
    message = f"{op}() got an unexpected keyword argument {keyword!r}"
    return TypeError(message + advice * (keyword in ("axis", "dim")))


def driver_error(function: str, status: int, name: str | None, text: str | None) -> CudaError:
    message = f"{function} failed with {name or 'an unknown error'} ({status})"
    error = CudaError(f"{message}: {text or 'no details'}. {_ADVICE.get(name or '', '')}".rstrip())
    error.status = status
    return error


def install_hint(extra: str) -> str:
    return f'In a checkout of cuda_kernels, run `pip install ".[{extra}]"`.'


def missing_peer(module: str, package: str) -> ImportError:
    return ImportError(f"{module} needs {package}; install the build that suits your driver")
