// An array as a kernel's template argument: its element type, and how its layout lets it be read.
#pragma once

#include "ck/contract.h"
#include "ck/pack.cuh"

namespace ck {

enum class Access {
  kAbsent,
  kNumber,    // a Python number, whose bits stand in place of the address
  kPacked,    // contiguous, and every pack is aligned
  kLoose,     // contiguous, with packs at any element
  kUniform,   // one value for the row
  kStrided,   // element by element
  kBytewise,  // the same, at any address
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

}  // namespace ck
