"""What reaches the driver, and what happens when it refuses."""

import contextlib
import ctypes
import io
import os
import struct
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import cuda_kernels as ck
from cuda_kernels.author import cli
from cuda_kernels.dispatch import registry
from cuda_kernels.runtime import call, devices


def test_import_and_host_calls_leave_cuda_alone(driver):
    ck.rms_norm(np.ones((2, 4), "float32"))
    assert driver.log() == []
    assert not {"cuda.bindings", "torch", "jax", "cupy", "numba"} & set(sys.modules)


def test_a_launch_is_the_plan_with_this_calls_addresses_and_scalars(driver):
    x, w = ck.empty((300, 65536), "bfloat16"), ck.empty(65536, "bfloat16")
    plan = ck.explain(ck.rms_norm, x, w)
    assert not driver.log("launch")
    fields = registry.named("rms_norm").contract.struct.field
    for eps in (0.25, 0.5):
        y = ck.rms_norm(x, w, eps=eps)
        _, device, *shape, holds_gil = driver.last("launch").values
        assert (device, *shape) == (0, plan.grid[0], plan.block, plan.cluster, 1)
        assert not holds_gil
        for name, code, value in [("x", "Q", x.ptr), ("y", "Q", y.ptr), ("eps", "f", eps)]:
            assert struct.unpack_from(code, driver.params(), fields(name).offset) == (value,)
    assert len(driver.log("plan")) == 1
    assert not driver.log("synchronize")


def test_new_row_counts_load_nothing(driver):
    for rows in (1, 2, 33, 1000, 70000):
        ck.rms_norm(ck.empty((rows, 1027), "float16"), ck.empty(1027, "float16"))
    assert len(driver.log("load")) == 1


def test_the_plan_cache_is_bounded_and_has_no_cliff(driver, tmp_path):
    os.environ["CUDA_KERNELS_RECORD"] = str(tmp_path / "a.workload")  # so that no template serves
    call.MAX_PLANS = 32
    x = ck.empty((64, 8))

    def plans_made(counts, laps):
        before = len(driver.log("plan"))
        for rows in [*range(1, counts + 1)] * laps:
            ck.rms_norm(x[:rows])
        return len(driver.log("plan")) - before

    assert plans_made(32, 2) == 32
    assert 9 < plans_made(33, 10) < 40  # evicting the oldest would make 298
    assert plans_made(64, 2) >= 2 * 32 - 1


def test_empty_input_launches_nothing(driver):
    for shape in [(0, 8), (3, 0)]:
        assert ck.rms_norm(ck.empty(shape)).numpy().shape == shape
        assert ck.explain(ck.rms_norm, ck.empty(shape)).regime == "empty"
    assert not driver.log("launch")


def test_the_launch_goes_to_the_arrays_device(driver):
    x = ck.empty((2, 8), device=1)
    assert ck.rms_norm(x).device == 1
    assert driver.last("launch").values[1] == 1
    assert devices.current() == 0
    with pytest.raises(ValueError, match="weight is on device 0, but x is on device 1"):
        ck.rms_norm(x, ck.empty(8))
    with pytest.raises(ValueError, match="stream is on device 0"):
        ck.rms_norm(x, stream=ck.Stream())
    with pytest.raises(ValueError, match="sees 2 device"):
        ck.empty(1, device=2)
    with ck.Stream(device=1):
        assert ck.zeros(4).device == 1


def test_host_and_device_arrays_do_not_mix(driver):
    with pytest.raises(TypeError, match=r"weight is on the host, but x is on device 0.*to_device"):
        ck.rms_norm(ck.empty((2, 8)), np.ones(8, "float32"))
    with pytest.raises(TypeError, match="out is on device 0"):
        ck.rms_norm(np.ones(8, "float32"), out=ck.empty(8))
    assert not driver.log("launch")


def test_overlap_is_checked_on_every_call(driver):
    x = ck.empty((12, 8))
    ck.rms_norm(x[:4], out=x[4:8])
    ck.rms_norm(x[:4], out=x[:4])
    with pytest.raises(ValueError, match="out overlaps x"):
        ck.rms_norm(x[:4], out=x[3:7])
    assert len(driver.log("launch")) == 2


def test_a_gpu_that_cannot_place_a_cluster_gets_a_smaller_one(driver):
    driver.set(cluster=4)
    ck.rms_norm(ck.empty((2, 65536), "float16"))
    assert driver.last("launch").values[4] == 4


def test_a_gpu_without_memory_pools(driver):
    driver.set(pools=0)
    address = ck.zeros(4).ptr
    assert driver.last("free").values == (0, address)


@pytest.mark.parametrize(
    "function",
    [
        *("cuInit", "cuDeviceGetAttribute", "cuDevicePrimaryCtxRetain", "cuMemPoolCreate"),
        *("cuMemAllocFromPoolAsync", "cuModuleLoadData", "cuModuleGetFunction", "cuEventRecord"),
        *("cuStreamWaitEvent", "cuLaunchKernelEx", "cuMemcpyDtoHAsync", "cuStreamSynchronize"),
    ],
)
def test_a_driver_failure_is_raised_and_passes(driver, function):
    def work():
        return ck.rms_norm(ck.zeros((2, 8)), stream=ck.Stream()).numpy()

    driver.fail(function, 2)
    with pytest.raises(ck.CudaError, match=f"{function} failed with CUDA_ERROR_OUT_OF_MEM") as info:
        work()
    assert info.value.status == 2
    driver.fail("")
    assert work().shape == (2, 8)
    from cuda.bindings import driver as api

    assert int(api.cuCtxGetCurrent()[1]) == 0, "a context was left current"


def test_an_old_driver_says_what_to_install(driver):
    driver.set(version=11080)
    assert not ck.is_available()
    with pytest.raises(ck.CudaError, match=r"supports CUDA 11\.8.*Install driver 5\d\d"):
        ck.empty(1)


def test_no_gpu_says_where_to_look(driver):
    driver.fail("cuInit", 100)
    assert not ck.is_available()
    with pytest.raises(ck.CudaError, match="CUDA_VISIBLE_DEVICES"):
        ck.Stream()


def test_no_extra_says_what_to_install(driver):
    sys.modules["cuda.bindings"] = None
    assert not ck.is_available()
    with pytest.raises(ck.CudaError, match=r'pip install ".\[cu13\]"'):
        ck.empty(1)


def test_no_nvrtc_says_what_to_install(driver):
    def missing(name):
        raise OSError(f"{name}: cannot open")

    x = ck.empty(8)
    ctypes.CDLL = missing
    with pytest.raises(ck.CompileError, match=r"^Compiling a kernel needs NVRTC 1\d.*pip install"):
        ck.rms_norm(x)


def test_calls_from_threads(driver):
    x = ck.empty((2, 8))
    ck.rms_norm(x)
    with ck.Stream():
        thread = threading.Thread(target=ck.rms_norm, args=[x])
        thread.start()
        thread.join()
    assert [entry.stream for entry in driver.log("launch")] == [1, 1]


def test_info_lists_the_gpus(driver):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["info"]) == 0
    for part in ("supports CUDA 13.0", "GPU 1    Recorder, sm_90a, 132 SMs, 80 GiB", "are ready"):
        assert part in output.getvalue()


def test_a_failed_allocation_gives_back_what_it_took_and_says_how_much(driver):
    ck.empty(1)
    driver.fail("cuMemAllocFromPoolAsync", 2)
    with pytest.raises(ck.CudaError, match=r"4,096.0 MiB were asked for, and 3,072 of .* 81,920"):
        ck.empty(1 << 30)
    assert driver.log()[-1].kind == "trim"


@pytest.mark.skipif(ck.runtime.MAJOR > 12, reason="only CUDA 12 runs on such a driver")
def test_an_exported_kernel_refuses_a_driver_older_than_its_cuda(driver):
    driver.set(version=12080)
    kernel, x = (
        ck.load(Path(__file__).with_name("stored") / "2.kernel"),
        ck.empty((1, 16), "float16"),
    )
    with pytest.raises(ValueError, match="compiled with CUDA 13, and the driver supports 12"):
        kernel[1](x, x, 16, 0.0)
