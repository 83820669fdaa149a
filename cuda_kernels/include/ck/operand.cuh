// An array as a kernel's template argument: its element type, and how its layout lets it be read.
#pragma once

#include "ck/contract.h"
#include "ck/pack.cuh"

namespace ck {

enum class Access {
  kAbsent,
  kNumber,    // a Python number, whose bits stand in place of the address
  kPacked,    // contiguous, and every vector is aligned
  kLoose,     // contiguous, with vectors at any element
  kUniform,   // one value for the row
  kStrided,   // element by element
  kBytewise,  // the same, at any address
  // The row engine passes these through shared memory; see row/staging.cuh.
  kTransposed,  // an input whose rows' elements of one column are neighbours
  kJoined,      // a result whose rows lie end to end
};

// A `Shared` array has one row, which serves all rows of the others.
template <class T, Access How, bool Shared = false>
struct Operand {
  using Element = T;
  static constexpr Access kAccess = How;
  static constexpr bool kShared = Shared;
  static constexpr bool kContiguous = How == Access::kPacked || How == Access::kLoose;

  const Array& array;

  CK_INLINE i64 step() const { return kContiguous ? sizeof(T) : array.step; }

  static CK_INLINE T read(const char* from) {
    return load_element<T, How != Access::kBytewise>(from);
  }
  static CK_INLINE void write(char* to, T x) { store_element<T, How != Access::kBytewise>(to, x); }
};

CK_INLINE u64 quotient(u64 dividend, const Divisor& divisor) {
  return __umul64hi(dividend, divisor.multiplier) >> divisor.shift;
}

template <class O>
constexpr bool kPresent = O::kAccess != Access::kAbsent;

// Call `visit(axis, index)` for each leading axis of a row. A row past the last counts as the last,
// so that threads without one of their own may load as the others do.
template <class Visit>
CK_INLINE void for_each_axis(const Leading& leading, i64 row, Visit visit) {
  u64 rest = min(row, leading.count - 1);
  int axis = 0;
  CK_LOOP
  for (; axis + 1 < leading.axes; ++axis) {
    const u64 outer = quotient(rest, leading.sizes[axis]);
    visit(axis, static_cast<i64>(rest - outer * leading.sizes[axis].value));
    rest = outer;
  }
  visit(axis, static_cast<i64>(rest));
}

CK_INLINE i64 row_offset(const Leading& leading, const Array& array, i64 row) {
  i64 offset = 0;
  for_each_axis(leading, row, [&](int axis, i64 index) { offset += index * array.strides[axis]; });
  return offset;
}

// One value of an operand that may also be a number, or absent.
template <class O>
CK_INLINE float read_value(const Array& array, i64 offset, float otherwise) {
  if constexpr (O::kAccess == Access::kAbsent) {
    return otherwise;
  } else if constexpr (O::kAccess == Access::kNumber) {
    return __uint_as_float(reinterpret_cast<u64>(array.data));
  } else {
    return widen(O::read(array.data + offset));
  }
}

// A vector that has room for N elements, however few.
template <class T, int N>
using RunOf = Pack<T, most(N, 4 / sizeof(T))>;

// N elements of a row from `first` on, a multiple of N. Only `count` exist, and the rest are zero.
template <int N, class O>
CK_INLINE auto load_run(const O& operand, const char* row, i64 first, int count) {
  RunOf<typename O::Element, N> run{};
  const char* from = row + first * operand.step();
  if (O::kAccess == Access::kPacked && N * run.kSize >= 4 && count >= N) {
    run.load(from);
  } else {
    CK_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) run.insert(i, O::read(from + i * operand.step()));
    }
  }
  return run;
}

// Round and store `value(0)` and on, in the same way.
template <int N, class O, class Values>
CK_INLINE void store_run(const O& operand, char* row, i64 first, int count, Values value) {
  const auto run = RunOf<typename O::Element, N>::of([&](int i) { return value(least(i, N - 1)); });
  char* to = row + first * operand.step();
  if (O::kAccess == Access::kPacked && N * run.kSize >= 4 && count >= N) {
    run.store(to);
  } else {
    CK_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) O::write(to + i * operand.step(), run.element(i));
    }
  }
}

}  // namespace ck
