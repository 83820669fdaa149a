"""Load the package through Hugging Face's `kernels`, after `cuda-kernels export --hub DIR`."""

import argparse
from pathlib import Path

import numpy as np
from kernels import get_local_kernel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    ck = get_local_kernel(parser.parse_args().folder)
    x = np.array([[3, 4, 0, 0]], np.float32)
    if ck.is_available():
        print("On the GPU:", ck.rms_norm(ck.to_device(x)).numpy())
    else:
        print("On the host:", ck.rms_norm(x))


if __name__ == "__main__":
    main()
