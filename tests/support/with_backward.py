"""A project whose op declares its backward op."""

import cuda_kernels as ck

from .gradients import Call
from .numerics import normal
from .projects import edit, starter

CONTRACT = """
/// The gradients of `unit_rows`. That of the weight is left for each row.
struct CK_OP(name="unit_rows_backward", error=1e-5, of="row") Backward {
  Leading leading;
  /// The rows.
  In x CK(shape="... n", dtype="floats");
  /// The factors.
  In weight CK(shape="n", dtype="x float32");
  /// The gradient of the result.
  In dy CK(shape="... n", dtype="x");
  /// The least length.
  float eps CK(default=1e-12, min=0.0);
  /// The gradient of the rows.
  Out dx CK(shape="... n", dtype="x");
  /// Each row's part of the weight's.
  Out dweight CK(shape="... n", dtype="float32");
};

}  // namespace ck"""
KERNEL = """
template <int Threads, class X, class Weight, class Dy, class Dx, class Dweight>
__global__ void unit_rows_backward(const __grid_constant__ Backward p) {
  const auto row = [&](const Array& a) { return a.data + row_offset(p.leading, a, blockIdx.x); };
  const auto x = [&](i64 at) { return load_run<1>(X{p.x}, row(p.x), at, 1)[0]; };
  const auto dy = [&](i64 at) { return load_run<1>(Dy{p.dy}, row(p.dy), at, 1)[0]; };
  const auto g = [&](i64 at) {
    return dy(at) * load_run<1>(Weight{p.weight}, p.weight.data, at, 1)[0];
  };
  float squares = 0.0f, along = 0.0f;
  for (i64 at = 0; at < p.x.columns; ++at) squares += x(at) * x(at), along += x(at) * g(at);
  const float length = fmaxf(sqrtf(squares), p.eps), share = length > p.eps ? along / squares : 0;
  for (i64 at = 0; at < p.x.columns; ++at) {
    store_run<1>(Dx{p.dx}, row(p.dx), at, 1, [&](int) { return (g(at) - share * x(at)) / length; });
    store_run<1>(Dweight{p.dweight}, row(p.dweight), at, 1,
                 [&](int) { return dy(at) * x(at) / length; });
  }
}

}  // namespace ck::kernels"""
DEFINITION = """
def _plan_backward(call, target):
    return author.plan_kernel(call, target, "serial", grid=math.prod(call.leading), threads=1)


def _gradients(x, weight, dy, eps):
    squares, g = (x.astype(float) ** 2).sum(-1, keepdims=True), dy.astype(float) * weight
    length = (squares**0.5).clip(eps)
    share = (length > eps) * (x * g).sum(-1, keepdims=True) / squares
    return (g - share * x) / length, dy * x / length


unit_rows_backward = author.Definition(_plan_backward, _gradients)
unit_rows = author.Definition(backward="unit_rows_backward", parallel=("...",), """


def with_backward(parent):
    """A call to differentiate, in which about half the rows are shorter than `eps`."""
    folder = starter(parent)
    edit(folder / "contract.h", "}  // namespace ck", CONTRACT)
    edit(folder / "kernels.cu", "}  // namespace ck::kernels", KERNEL)
    edit(folder / "definition.py", "unit_rows = author.Definition(", DEFINITION)

    def oracle(x, weight, eps):
        return x / x.norm(dim=-1, keepdim=True).clamp(eps) * weight

    args = normal((3, 20, 36)), normal(36, seed=1)
    return Call(ck.load(folder).unit_rows, oracle, args, {"eps": 6.0})
