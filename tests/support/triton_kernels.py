import triton
import triton.language as tl


@triton.jit
def fill(out, value, step, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places * step, value, mask=places < count)


@triton.jit
def product(a, b, out, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(out + places, tl.dot(tl.load(a + places), tl.load(b + places)))


@triton.jit
def described(out):
    out.store([0, 0], tl.zeros([16, 16], tl.float32))


@triton.jit
def describe(out):
    described(tl.make_tensor_descriptor(out, [16, 16], [16, 1], [16, 16]))


@triton.jit
def optional(out, extra):
    tl.store(out, 1.0)


@triton.jit
def streaming(out, stream):
    tl.store(out, stream)
