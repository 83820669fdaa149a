#include "norm/contract.h"
#include "norm/stages.cuh"

namespace ck::kernels {

template <class S, class X, class Weight, class Y>
CK_ROW_KERNEL(rms_norm, RmsNorm) {
  const auto body = [&](auto& row) {
    const auto x = row.load(X{p.x});
    const auto weight = row.load_weight(Weight{p.weight});
    row.store(Y{p.y}, ck::rms_norm(row, x, weight, p.eps, p.weight_offset));
  };
  for_each_row<S>(p.rows, Y{p.y}, body, X{p.x}, Weight{p.weight});
}

template <class S, class X, class Residual, class Weight, class Y, class H>
CK_ROW_KERNEL(add_rms_norm, AddRmsNorm) {
  const auto body = [&](auto& row) {
    const auto x = row.load(X{p.x});
    const auto residual = row.load(Residual{p.residual});
    const auto weight = row.load_weight(Weight{p.weight});
    const auto h = x + residual;
    row.store(Y{p.y}, ck::rms_norm(row, h, weight, p.eps, p.weight_offset));
    row.store(H{p.h}, h);
  };
  for_each_row<S>(p.rows, Y{p.y}, body, Residual{p.residual}, Weight{p.weight});
}

template <class S, class X, class Weight, class Bias, class Y>
CK_ROW_KERNEL(layer_norm, LayerNorm) {
  const auto body = [&](auto& row) {
    const auto x = row.load(X{p.x});
    const auto weight = row.load_weight(Weight{p.weight});
    const auto bias = row.load_weight(Bias{p.bias});
    row.store(Y{p.y}, ck::layer_norm(row, x, weight, bias, p.eps));
  };
  for_each_row<S>(p.rows, Y{p.y}, body, X{p.x}, Weight{p.weight}, Bias{p.bias});
}

template <class S, class X, class Residual, class Weight, class Bias, class Y, class H>
CK_ROW_KERNEL(add_layer_norm, AddLayerNorm) {
  const auto body = [&](auto& row) {
    const auto x = row.load(X{p.x});
    const auto residual = row.load(Residual{p.residual});
    const auto weight = row.load_weight(Weight{p.weight});
    const auto bias = row.load_weight(Bias{p.bias});
    const auto h = x + residual;
    row.store(Y{p.y}, ck::layer_norm(row, h, weight, bias, p.eps));
    row.store(H{p.h}, h);
  };
  for_each_row<S>(p.rows, Y{p.y}, body, Residual{p.residual}, Weight{p.weight}, Bias{p.bias});
}

template <class S, class X, class Scale, class Shift, class Y, bool Layer>
CK_ROW_KERNEL(adaln, AdaLn) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) {
    const auto x = row.load(X{p.x});
    const auto scale = row.load_weight(Scale{p.scale});
    const auto shift = row.load_weight(Shift{p.shift});
    row.store(Y{p.y}, ck::adaln<Layer>(row, x, scale, shift, p.eps));
  });
}

}  // namespace ck::kernels
