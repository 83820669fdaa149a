// The first launch of a call with penalties. A block counts the tokens that fall in its part of a
// row, and writes that part's new logits in float32.
#include "ck/operand.cuh"
#include "sample/contract.h"

namespace ck::kernels {

template <int Threads, int Span, class Logits, class History, class Prompt, class Repetition,
          class Presence, class Frequency>
__global__ __launch_bounds__(Threads) void sample_penalties(const __grid_constant__ Sample p) {
  constexpr u32 kInPrompt = 1u << 31;
  __shared__ u32 counts[Span];
  const u32 width = p.logits.columns, parts = (width + Span - 1) / Span,
            first = blockIdx.x % parts * Span;
  const i64 row = blockIdx.x / parts;
  const auto offset = [&](const Array& array) { return row_offset(p.leading, array, row); };
  for (int i = threadIdx.x; i < Span; i += Threads) counts[i] = 0;
  __syncthreads();
  await_earlier_kernels();
  const auto for_each_token = [&](auto tokens, auto visit) {
    using O = decltype(tokens);
    const char* const start = tokens.array.data + offset(tokens.array);
    _Pragma("unroll 4") for (i64 i = threadIdx.x; i < kPresent<O> * tokens.array.columns;
                             i += Threads) {
      const u64 place = i64(O::read(start + i * tokens.array.step)) - first;
      if (place < Span) visit(counts + place);
    }
  };
  for_each_token(History{p.history}, [](u32* count) { atomicAdd(count, 1); });
  for_each_token(Prompt{p.prompt}, [](u32* count) { atomicOr(count, kInPrompt); });
  __syncthreads();

  const float repetition =
      read_value<Repetition>(p.repetition_penalty, offset(p.repetition_penalty), 1.0f);
  const float presence = read_value<Presence>(p.presence_penalty, offset(p.presence_penalty), 0.0f);
  const float frequency =
      read_value<Frequency>(p.frequency_penalty, offset(p.frequency_penalty), 0.0f);
  const char* const from = p.logits.data + offset(p.logits) + first * p.logits.step;
  float* const to = reinterpret_cast<float*>(p.penalized) + row * ((width + 3) & -4) + first;
  float logits[Span / Threads];
  CK_UNROLL
  for (int j = 0, i = threadIdx.x; j < Span / Threads; ++j, i += Threads)
    logits[j] = first + i < width ? widen(Logits::read(from + i * p.logits.step)) : 0.0f;
  CK_UNROLL
  for (int j = 0, i = threadIdx.x; j < Span / Threads; ++j, i += Threads) {
    float logit = logits[j];
    if (counts[i]) logit = logit < 0.0f ? __fmul_rn(logit, repetition) : logit / repetition;
    if (const u32 count = counts[i] & ~kInPrompt)
      logit = logit - __fmul_rn(frequency, count) - presence;
    if (first + i < width) to[i] = repetition > 0.0f ? logit : not_a_number();
  }
}

}  // namespace ck::kernels
