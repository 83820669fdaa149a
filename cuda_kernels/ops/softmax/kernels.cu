#include "softmax/contract.h"
#include "softmax/stages.cuh"

namespace ck::kernels {

template <class S, class X, class Y>
CK_ROW_KERNEL(softmax, Softmax) {
  const auto body = [&](auto& row) {
    row.store(Y{p.y}, ck::softmax(row, row.load(X{p.x}), p.scale));
  };
  for_each_row<S>(p.rows, Y{p.y}, body, X{p.x});
}

template <class S, class X, class Y>
CK_ROW_KERNEL(log_softmax, LogSoftmax) {
  const auto body = [&](auto& row) {
    row.store(Y{p.y}, ck::log_softmax(row, row.load(X{p.x}), p.scale));
  };
  for_each_row<S>(p.rows, Y{p.y}, body, X{p.x});
}

template <class S, class Logits, class Targets, class Loss>
CK_ROW_KERNEL(cross_entropy, CrossEntropy) {
  for_each_row<S>(p.rows, Logits{p.logits}, [&](auto& row) {
    const i64 target = row.value(Targets{p.targets});
    const auto loss = ck::cross_entropy(row, row.load(Logits{p.logits}), target, p.ignore_index);
    row.template store_groups<kWholeRow>(Loss{p.loss}, loss);
  });
}

}  // namespace ck::kernels
