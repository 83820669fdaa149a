"""Each array library: results come back in it, without copies, in the order of its streams."""

import gc

import numpy as np
import pytest
from support.numerics import FLOATS, assert_within_bound, normal
from support.stalls import stall

import cuda_kernels as ck

pytestmark = pytest.mark.gpu


@pytest.fixture
def numba():
    return pytest.importorskip("numba.cuda")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.mark.parametrize("dtype", FLOATS)
def test_cupy(cupy, dtype):
    x, w = normal((9, 520), dtype), normal(520, dtype, 1)
    y = ck.rms_norm(cupy.asarray(x)[::-1, ::-1], cupy.asarray(w))
    assert isinstance(y, cupy.ndarray)
    assert_within_bound(ck.rms_norm, y.get(), x[::-1, ::-1], w)
    q = ck.cast(y, "float8_e4m3fn")
    assert isinstance(q, cupy.ndarray)
    assert ck.asarray(q).numpy().tobytes() == ck.cast(y.get(), "float8_e4m3fn").tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_numba(numba, dtype):
    x, w = normal((9, 520), dtype), normal(520, dtype, 1)
    stream = numba.stream()
    y = ck.rms_norm(numba.to_device(x, stream)[1:, 8:], numba.to_device(w)[8:])
    assert numba.is_cuda_array(y) and y.stream is stream
    got = y.copy_to_host(stream=stream)
    stream.synchronize()
    assert_within_bound(ck.rms_norm, got, x[1:, 8:], w[8:])
    assert isinstance(ck.cast(y, "bfloat16"), ck.DeviceArray)
    assert ck.rms_norm(numba.to_device(x)[:0]).shape == (0, 520)


@pytest.mark.parametrize("dtype", FLOATS)
def test_torch(torch, dtype):
    x = normal((9, 520), dtype)
    tensor = torch.tensor(x.astype("float32"), device="cuda").to(getattr(torch, dtype))
    y, h = ck.add_rms_norm(tensor.T, tensor.T)
    assert y.is_cuda and y.dtype == tensor.dtype
    got = tuple(each.float().cpu().numpy().astype(x.dtype) for each in (y, h))
    assert_within_bound(ck.add_rms_norm, got, x.T, x.T)
    assert ck.cast(tensor, "float8_e5m2").dtype == torch.float8_e5m2
    with pytest.raises(TypeError, match="requires a gradient"):
        ck.rms_norm(tensor.requires_grad_())


@pytest.mark.parametrize("dtype", FLOATS)
def test_jax(jax, dtype):
    x, w = normal((9, 520), dtype), normal(520, dtype, 1)
    array = jax.numpy.asarray(x)
    y = ck.rms_norm(array, jax.numpy.asarray(w))
    assert isinstance(y, jax.Array) and y.devices() == array.devices()
    assert_within_bound(ck.rms_norm, np.asarray(y), x, w)
    assert ck.cast(array, "float8_e4m3fn").dtype.name == "float8_e4m3fn"
    with pytest.raises(ValueError, match="out is read-only"):
        ck.rms_norm(array, out=array)
    with pytest.raises(TypeError, match="tracer"):
        jax.jit(ck.rms_norm)(array)


def test_jax_arrays_outlive_the_work_on_them(jax):
    x = normal((2048, 2048))
    slow = jax.jit(lambda a: jax.lax.fori_loop(0, 100, lambda _, b: b @ b * 0, a) + a)
    ck.rms_norm(slow(jax.numpy.asarray(x))).block_until_ready()
    with ck.Stream() as stream:
        stall(stream)
        y = ck.rms_norm(slow(jax.numpy.asarray(x)))
        jax.numpy.zeros(x.shape).block_until_ready()  # would take the dropped input's memory
    later = slow(y)
    del y
    gc.collect()
    ck.zeros(x.shape)  # would take the dropped result's memory
    assert_within_bound(ck.rms_norm, np.asarray(later), x)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyInterface])
@pytest.mark.parametrize("dtype", FLOATS)
def test_unknown_libraries(cupy, wrap, dtype):
    x = normal((9, 520), dtype)
    y = ck.rms_norm(wrap(cupy.asarray(x)[:, 3:]))
    assert isinstance(y, ck.DeviceArray)
    assert_within_bound(ck.rms_norm, y.numpy(), x[:, 3:])


def test_exports_share_memory(cupy, torch, numba, jax):
    x = normal((6, 8))
    ours = ck.to_device(x)[1:, ::2]
    assert cupy.asarray(ours).data.ptr == cupy.from_dlpack(ours).data.ptr == ours.ptr
    assert torch.from_dlpack(ours).data_ptr() == ours.ptr
    assert numba.as_cuda_array(ours).__cuda_array_interface__["data"][0] == ours.ptr
    assert np.array_equal(cupy.asarray(ours).get(), x[1:, ::2])
    assert np.array_equal(torch.from_dlpack(ours).cpu().numpy(), x[1:, ::2])
    assert np.array_equal(jax.numpy.from_dlpack(ours.copy()), x[1:, ::2])
    theirs = cupy.asarray(x)
    assert ck.asarray(theirs).ptr == theirs.data.ptr


@pytest.mark.parametrize("elsewhere", [False, True])
def test_order_on_a_cupy_stream(cupy, elsewhere):
    x = normal((64, 1024))
    source, side = cupy.asarray(x), ck.Stream() if elsewhere else None
    ck.rms_norm(source).copy().fill(0)  # compiles
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        late = cupy.zeros_like(source)
        stall(stream)
        late[...] = source
        if elsewhere:
            stall(side)
            stall(side)
        y = ck.rms_norm(late, stream=side).copy()
        late.fill(0)
        assert not stream.done, "the call waited on the host"
        assert_within_bound(ck.rms_norm, y.get(), x)


def test_order_on_a_torch_stream(torch):
    x = normal((64, 1024))
    source = torch.tensor(x, device="cuda")
    ck.rms_norm(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        late = torch.zeros_like(source)
        stall(stream)
        late.copy_(source)
        assert_within_bound(ck.rms_norm, ck.rms_norm(late).cpu().numpy(), x)


def test_capture_by_cupy(cupy):
    x = normal((8, 1024))
    array, ours = cupy.zeros(x.shape, "float32"), ck.zeros(x.shape)
    ck.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = ck.rms_norm(array * 2)
        z = ck.swiglu(ours, y)
        graph = stream.end_capture()
        array.set(x)
        ours[...] = x
        ck.synchronize()  # that write is on our stream, which CuPy's replay does not follow
        graph.launch()
        assert_within_bound(ck.swiglu, z.numpy(), x, y.get())
        assert_within_bound(ck.rms_norm, y.get(), 2 * x)


def test_capture_by_torch(torch):
    x = normal((8, 1032))
    tensor, graph = torch.zeros(x.shape, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ck.rms_norm(tensor * 2)  # its first call: it compiles and loads within the capture
    tensor.copy_(torch.tensor(x))
    graph.replay()
    assert_within_bound(ck.rms_norm, y.cpu().numpy(), 2 * x)


def test_our_graph_of_other_libraries_arrays(cupy, jax):
    x, w = normal((8, 1024)), normal(1024, seed=1)
    array = cupy.zeros(x.shape, "float32")
    with ck.Graph() as graph:
        y = ck.rms_norm(array, jax.numpy.asarray(w))
    array.set(x)
    graph.launch(ck.Stream())
    assert_within_bound(ck.rms_norm, y.get(), x, w)
