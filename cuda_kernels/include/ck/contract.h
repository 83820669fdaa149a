// The notation of contract headers. An op is a struct marked CK_OP, which is also the one
// parameter of its kernels. Fields marked CK are the op's arguments and results, in order; the
// launch plan fills the others, and each `char*` that it names as a workspace gets its address.
// Marks hold Python literals, and /// comments become the docs.
//
// CK_OP(name=, error=, of=, derived=)
//   error, of  before rounding, a result is within `error` times a size from the float64 result:
//              that of the "element", that or 1 if larger ("unit"), the largest in its "row", or
//              the sum of those of its "terms", for each 256 of them. Without these, the op's own
//              text must give its bound
//   derived    axes that the `check` of the op's definition works out
//
// In, InOut, Out: CK(shape=, dtype=, ...)
//   shape      axes by name or number; a first "..." stands for leading axes, which broadcast
//   dtype      dtype names, the sets "floats", "quantized", "integers", "indices" and "any", or an
//              earlier field, meaning its dtype
//   broadcast  (In) the named axes may be missing or have size 1
//   optional   (In) may be None, which is its default
//   nullable   (In) may be None, but has no default
//   keyword    (In) is keyword-only
//   number     (In) may be a Python number, which `min` and `max` may limit and `default` give
//   packed     (In, built-in ops) may be a `QuantizedWeight`, whose other arrays go to the inputs
//              <name>_scale, <name>_zero and <name>_order
//   generator  (InOut) is the state of a `Generator`, which the caller passes instead
//   when       (Out) a bool without which this result is left out. The last ones may share one
//   given      (Out) an optional input that, when passed, is returned in its place
//   may_be     (Out) the inputs that it may overwrite in place
// An InOut is an argument that the op changes, and takes the keys of an In.
//
// Scalars: CK(default=, keyword=, ...), keyword-only unless keyword=False
//   float      finite, and at least `min`; with default=None, None arrives as NaN. `needs` names
//              a bool or an optional input without which any value but the default is refused, or
//              with warns=True, warned of
//   long long  any 64-bit integer
//   bool, Choice (choices="a b"), DType (choices=), Size (positive; None arrives as 0)
//              options: the plan sees them, so a new value may compile a kernel. A Choice or a
//              DType with default=None also takes None. In a built-in op, a Choice with
//              function=True also takes a Python function, as a Function does
//
// Function, FunctionArguments: CK(), last in a built-in op
//   the caller's Python functions, and a tuple of arrays and numbers for them. A call with any goes
//   to the op that the `specialize` of its definition makes
#pragma once

#ifdef CK_CODEGEN
#define CK(...) __attribute__((annotate("CK(" #__VA_ARGS__ ")")))
#else
#define CK(...)
#endif
#define CK_OP CK

namespace ck {

constexpr int kMaxAxes = 7;  // leading axes that remain after merging

// An array as a kernel sees it. All distances are in bytes.
struct Array {
  char* data;
  long long step;               // from one column to the next
  long long strides[kMaxAxes];  // of the leading axes, innermost first
  long long begin, end;         // the array lies within [data + begin, data + end)
  long long rows, columns;      // of a table, whose size is not that of the call
};

// An array as sm_90's TMA sees it. The launch writes those that the plan lists.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// Division by `value` as a multiplication, exact for dividends below 2^63 and `value` above 1.
struct Divisor {
  unsigned long long value;
  unsigned long long multiplier;
  int shift;
};

// The leading axes of a call, after merging.
struct Leading {
  long long count;  // of rows
  int axes;
  Divisor sizes[kMaxAxes - 1];  // of all but the outermost, innermost first
};

using In = Array;
using InOut = Array;
using Out = Array;
using Choice = long long;
using DType = long long;
using Size = long long;
using Function = bool;
using FunctionArguments = bool;

}  // namespace ck
