import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import cuda_kernels as ck
from cuda_kernels.build import nvrtc

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
sys.path.append(str(EXAMPLES))

WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))  # so that importing one fails
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(
    params=[
        pytest.param(False, id="host", marks=pytest.mark.one_major),
        pytest.param(True, id="gpu", marks=pytest.mark.gpu),
    ]
)
def on_gpu(request):
    return request.param


def pytest_collection_finish():
    """Load our NVRTC first, since the peers here may be built for the other major."""
    with suppress(ck.CompileError):
        nvrtc.find()


@pytest.fixture
def torch(on_gpu):
    module = pytest.importorskip("torch")
    if on_gpu and not module.cuda.is_available():
        pytest.skip("this torch is built without CUDA")
    return module


@pytest.fixture
def example(on_gpu):
    """Run an example as a user would, but `without` some packages, and return what it prints."""

    def run(name, *arguments, without="torch", fails=False):
        hidden = {} if on_gpu else {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        result = subprocess.run(
            [sys.executable, "-c", WITHOUT, without, EXAMPLES / name, *map(str, arguments)],
            cwd=EXAMPLES,
            env=os.environ | hidden,
            capture_output=True,
            text=True,
        )
        assert bool(result.returncode) == fails, result.stdout + result.stderr
        return result.stderr if fails else result.stdout

    return run
