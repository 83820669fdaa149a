"""Call the kernel that export_gluon.py wrote, with neither Triton nor torch."""

import argparse

import numpy as np

import cuda_kernels as ck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    kernel = ck.load(parser.parse_args().file)
    print(kernel)
    if not ck.is_available():
        print("No usable GPU (`cuda-kernels info` says why), and the kernel has no host path.")
        return
    rows = np.random.default_rng(0).standard_normal((300, 1024)).astype("float16")
    x, y = ck.to_device(rows), ck.empty(rows.shape, "float16")
    kernel[300](x, y, 1024, 1e-12)
    wanted = rows / np.linalg.norm(rows.astype("float64"), axis=-1, keepdims=True)
    print(
        f"The relative error is {np.linalg.norm(y.numpy() - wanted) / np.linalg.norm(wanted):.1e}"
    )
    try:
        kernel[300](x, y, 1000, 1e-12)
    except ValueError as error:
        print("Refused:", error)


if __name__ == "__main__":
    main()
