// A block that takes many rows in turn copies its next ones to shared memory with cp.async, so that
// memory stays busy during a row's reductions. A thread reads only what it copied, and so needs no
// barrier.
#pragma once

#include "ck/row/engine.cuh"
#include "ck/shared.cuh"

namespace ck {

// Bit k of `Mask` says whether a kernel's k-th stream is copied. Its vectors must be aligned, and
// whole or absent.
template <int Stages, u32 Mask>
struct Pipeline {
  static constexpr int kStages = Stages;
  static constexpr bool takes(int stream) { return stream < 32 && (Mask >> stream & 1); }
};

// Zeros, unless it `exists`.
template <int Bytes>
CK_INLINE void copy_vector(u32 to, const char* from, bool exists) {
  if constexpr (Bytes == 16) {
    copy_chunk(to, from, 16 * exists);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes),
                 "r"(Bytes * exists)
                 : "memory");
  }
}

// A stage has each stream's slots in turn, and each slot a vector for every thread.
template <class S, class Pipe, class... Streams>
class PipelinedRow : public Row<S> {
 public:
  using Row<S>::Row;

  // Start to copy `next` to the stage `ahead` of this row's.
  CK_INLINE void fetch(int ahead, const Segment<S>& next, const Streams&... streams) const {
    const int stage = stage_ + ahead - (stage_ + ahead >= Pipe::kStages) * Pipe::kStages;
    int stream = 0;
    (fetch_one(stage, stream++, next, streams), ...);
  }

  CK_INLINE void advance() { stage_ = stage_ + 1 == Pipe::kStages ? 0 : stage_ + 1; }

  template <int Stream, class From>
  CK_INLINE auto take(const From& from) const {
    if constexpr (Pipe::takes(Stream)) {
      Loaded<S, typename From::Element> tile;
      CK_UNROLL
      for (int slot = 0; slot < S::kPacks; ++slot)
        tile.packs[slot].load(place<From>(stage_, Stream, slot));
      return tile;
    } else {
      return this->load(from);
    }
  }

 private:
  template <class From>
  static constexpr int kBytes = S::kVector * sizeof(typename From::Element);

  // That a thread has in a stage, for the streams before `end`.
  static CK_INLINE int bytes_before(int end) {
    int stream = 0, bytes = 0;
    ((bytes += (stream < end && Pipe::takes(stream)) * S::kPacks * kBytes<Streams>, ++stream), ...);
    return bytes;
  }

  template <class From>
  static CK_INLINE char* place(int stage, int stream, int slot) {
    const int each = stage * bytes_before(32) + bytes_before(stream) + slot * kBytes<From>;
    return &dynamic_shared<char>() + each * blockDim.x + threadIdx.x * kBytes<From>;
  }

  template <class From>
  static CK_INLINE void fetch_one(int stage, int stream, const Segment<S>& next, const From& from) {
    if constexpr (Pipe::kStages && kBytes<From> <= 16) {
      if (!Pipe::takes(stream)) return;
      const char* const origin = next.start(from) + next.origin() * from.step();
      CK_UNROLL
      for (int slot = 0; slot < S::kPacks; ++slot) {
        const auto span = next.span(slot);
        copy_vector<kBytes<From>>(shared_address(place<From>(stage, stream, slot)),
                                  origin + span.offset * from.step(), span.any());
      }
    }
  }

  int stage_ = 0;
};

template <int Stream, class R, class From>
CK_INLINE auto load_stream(const R& row, const From& from) {
  if constexpr (R::Shape::kTeam == Team::kLoop) {
    return row.load(from);
  } else {
    return row.template take<Stream>(from);
  }
}

}  // namespace ck
