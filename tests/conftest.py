import os
import sys
from pathlib import Path

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
ROOT = Path(__file__).resolve().parent.parent
# Last, so that an installed cuda_kernels is the one under test.
sys.path.append(str(ROOT))

from support import isolation  # noqa: E402

import cuda_kernels as ck  # noqa: E402


def pytest_report_header():
    return f"cuda_kernels: {Path(ck.__file__).parent}, CUDA {ck.runtime.MAJOR}"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the user's cache out of the tests; workers of one run share theirs."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("CUDA_KERNELS_CACHE", str(shared / "kernels"))


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker waits for one at the end."""
    items.sort(key=lambda item: item.path.name != "test_packaging.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ck.is_available():
        reason = "no usable GPU; `cuda-kernels info` says why"
        if os.environ.get("CUDA_KERNELS_REQUIRE_GPU") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


def pytest_terminal_summary(terminalreporter):
    """A run without a GPU says how much it left out, and whether the record makes up for that."""
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("no usable GPU" in str(each.longrepr) for each in skipped):
        from benchmarks import record

        terminalreporter.write_sep("=", f"{count} tests were skipped for want of a GPU")
        terminalreporter.write_line(record.verdict(f"gpu-tests-cu{ck.runtime.MAJOR}.json")[1])


@pytest.fixture(scope="session")
def recording_driver(tmp_path_factory):
    return isolation.build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(recording_driver):
    """The recording driver. A test that takes it runs in a process of its own."""
    return recording_driver


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "driver" not in pyfuncitem.funcargs:
        return None
    names = pyfuncitem._fixtureinfo.argnames
    isolation.run(pyfuncitem.obj, {name: pyfuncitem.funcargs[name] for name in names})
    return True


def pytest_make_parametrize_id(val):
    if type(val).__name__.endswith("Tile"):
        return f"{val.rows}x{val.columns}"
    return val.name if type(val).__name__ == "Case" else None
