"""Take real rows of SmolLM2-135M through the fused kernels, check them, and time them.

The rows are the model's embedding table and the weights are its first layer's norms.
"""

import argparse
import importlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

import cuda_kernels as ck

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TENSORS = (
    "model.embed_tokens.weight",
    "model.layers.0.input_layernorm.weight",
    "model.layers.0.post_attention_layernorm.weight",
)
EPS = 1e-5
REPEATS = 20


def load(model: str) -> list[np.ndarray]:
    file = Path(model, "model.safetensors")
    if not Path(model).is_dir():
        from huggingface_hub import hf_hub_download

        file = Path(hf_hub_download(model, file.name))
    with safe_open(file, "numpy") as weights:
        return [weights.get_tensor(name) for name in TENSORS]


def libraries() -> Iterator[tuple[str, Any, Callable[[np.ndarray], Any]]]:
    """Yield each array library that is installed, a dtype that it holds, and its upload."""
    yield "DeviceArray", ml_dtypes.bfloat16, ck.to_device
    for name, module, upload, dtype in (
        ("CuPy", "cupy", "asarray", ml_dtypes.bfloat16),
        ("Numba", "numba.cuda", "to_device", np.float16),
    ):
        try:
            yield name, dtype, getattr(importlib.import_module(module), upload)
        except ImportError:
            print(f"{name:<12}is not installed")


def download(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else ck.asarray(array).numpy()


def rms_norm64(x: np.ndarray, weight: np.ndarray) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * weight


def last_places(got: np.ndarray, exact: np.ndarray) -> float:
    """The worst error, in units of the result's last place. Rounding alone gives up to 0.5."""
    limits = ml_dtypes.finfo(got.dtype)  # type: ignore[no-untyped-call]
    size = np.maximum(np.abs(exact), float(limits.tiny))
    unit = 2 ** np.floor(np.log2(size)) * float(limits.eps)
    return float((np.abs(got.astype(np.float64) - exact) / unit).max())


def seconds(op: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    """Time one call, from a graph of several."""
    with ck.Graph() as graph:
        for _ in range(REPEATS):
            op(*args, **kwargs)
    graph.launch()
    start = ck.Event(timing=True).record()
    graph.launch()
    return ck.Event(timing=True).record().seconds_since(start) / REPEATS


def run(library: str, upload: Callable[[np.ndarray], Any], tensors: list[np.ndarray]) -> bool:
    x, first, second = map(upload, tensors)
    normed = ck.rms_norm(x, first, eps=EPS)
    added = ck.add_rms_norm(normed, x, second, eps=EPS)
    gated = ck.swiglu(added[0], x)

    x64, first64, second64, normed64, y64 = (
        download(array).astype(np.float64) for array in (x, first, second, normed, added[0])
    )
    steps: list[tuple[Any, tuple[Any, ...], Any, Any, int]] = [
        (ck.rms_norm, (x, first), normed, rms_norm64(x64, first64), 2),
        (ck.add_rms_norm, (normed, x, second), added, rms_norm64(normed64 + x64, second64), 4),
        (ck.swiglu, (added[0], x), gated, y64 / (1 + np.exp(-y64)) * x64, 3),
    ]
    matches = True
    for op, args, out, exact, arrays in steps:
        error = last_places(download(out[0] if isinstance(out, tuple) else out), exact)
        matches &= error <= 0.51
        if library == "NumPy":
            start = time.perf_counter()
            op(*args)
            elapsed = time.perf_counter() - start
        else:
            options = {} if op is ck.swiglu else {"eps": EPS}
            elapsed = seconds(op, *args, out=out, **options)
        speed = arrays * tensors[0].nbytes / elapsed / 1e9
        print(
            f"{library:<12}{tensors[0].dtype.name:<10}{op.__name__:<14}{error:>7.3f}{speed:>10.1f}"
        )
    return matches


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a hub name or a folder")
    model = parser.parse_args().model
    try:
        tensors = load(model)
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"Cannot load {model}: {error}")

    if ck.is_available():
        print(f"Running on the GPU with CUDA {ck.runtime.MAJOR}.")
        runs = libraries()
    else:
        print("No usable GPU (`cuda-kernels info` says why), so this runs the NumPy host path.")
        tensors[0], runs = tensors[0][:4096], iter([("NumPy", ml_dtypes.bfloat16, np.asarray)])
    print("{} rows of {}. Error is in last places against float64.\n".format(*tensors[0].shape))
    print(f"{'arrays':<12}{'dtype':<10}{'op':<14}{'error':>7}{'GB/s':>10}")
    results = [run(name, up, [t.astype(dtype) for t in tensors]) for name, dtype, up in runs]
    print("\nAll results match float64." if all(results) else "\nSome results are WRONG.")
    print("torch was", "imported." if "torch" in sys.modules else "never imported.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
