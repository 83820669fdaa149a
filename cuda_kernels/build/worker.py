"""One run of NVRTC: in this process, or in a worker, whose script is this file.

A process's NVRTC parses one source at a time, which is about a third of its work. So threads alone
cannot keep many cores busy. To start quickly, a worker imports nothing of the package.
"""

import ctypes
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

Source = tuple[str, str, Mapping[str, str], Sequence[str]]  # its name, text, headers and kernels
Output = tuple[str, bytes | None, dict[str, str]]  # the log, any cubin, and each kernel's symbol


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return values[0] if values else None


def run(source: Source, options: Sequence[str]) -> Output:
    from cuda.bindings import nvrtc as api

    name, text, headers, kernels = source
    texts, names = [each.encode() for each in headers.values()], [n.encode() for n in headers]
    program = _checked(
        api.nvrtcCreateProgram(text.encode(), name.encode(), len(names), texts, names)
    )
    try:
        for kernel in kernels:
            _checked(api.nvrtcAddNameExpression(program, kernel.encode()))
        (status,) = api.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        raw = bytearray(_checked(api.nvrtcGetProgramLogSize(program)))
        _checked(api.nvrtcGetProgramLog(program, raw))
        log = raw.rstrip(b"\0").decode(errors="replace")
        if status:
            return log, None, {}
        cubin = bytearray(_checked(api.nvrtcGetCUBINSize(program)))
        _checked(api.nvrtcGetCUBIN(program, cubin))
        symbols = {
            kernel: _checked(api.nvrtcGetLoweredName(program, kernel.encode())).decode()
            for kernel in kernels
        }
        return log, bytes(cubin), symbols
    finally:
        api.nvrtcDestroyProgram(program)


def run_aside(libraries: Sequence[str], source: Source, options: Sequence[str]) -> Output | None:
    """Run in a worker that loads these libraries. Return None if none can start, or it dies."""
    import subprocess

    # In a frozen or embedded Python, the executable is the user's whole program.
    if hasattr(sys, "frozen") or not os.path.basename(sys.executable or "").startswith("python"):
        return None
    try:
        done = subprocess.run(
            [sys.executable, "-S", "-P", __file__],
            input=pickle.dumps((sys.path, libraries, source, options)),
            capture_output=True,
            check=True,
            process_group=0,  # so that Ctrl-C is the caller's alone to handle
        )
        output: Output = pickle.loads(done.stdout)
    except (OSError, subprocess.CalledProcessError, pickle.UnpicklingError, EOFError):
        return None
    return output


if __name__ == "__main__":
    sys.path[:], files, *arguments = pickle.load(sys.stdin.buffer)
    for file in files:
        ctypes.CDLL(file)
    pickle.dump(run(*arguments), sys.stdout.buffer)
