// How a warp of the Hopper kernel finishes its accumulators and stores them. Warps never wait for
// each other here: each has its own buffers and starts its own copies.
#pragma once

#include "gemm/hopper_tile.cuh"

namespace ck::linear {

template <class T>
class ResultWriter {
  using P = typename T::P;
  // A quick activation's error vanishes in the rounding to 16 bits or fewer.
  using Finisher = Epilogue<P, (sizeof(typename P::YElement) < 4)>;
  using Function = typename Finisher::Function;
  using Tail = typename Finisher::Tail;
  static constexpr int kFirstHeld = T::kSlabs * T::kBatches - T::kHeld;
  static constexpr int kPairs = T::kResults / 4;  // that a lane has in each slab
  // A gate that comes in no box is likely to have one row for each batch. Its values for a lane's
  // upper row are loaded early, and mostly serve the lower row too.
  static constexpr bool kEarlyGate = P::Gate::kAccess == Access::kPacked && !T::kBoxedGate &&
                                     sizeof(typename P::Gate::Element) == 2 && !P::kUpcasts;
  static_assert(T::kResults % 16 == 0);

 public:
  using Accumulators = typename P::Sum[T::kSlabs][T::kColumns / 2];

  // `down` is the warp's first row within a tile.
  CK_INLINE ResultWriter(const typename T::Params& p, typename T::Storage& shared, int warp,
                         int down)
      : epilogue_{p},
        shared_(shared),
        buffers_(shared_address(shared.buffers(warp))),
        down_(down) {}

  // Do what needs no accumulators, while the last of them are made.
  CK_INLINE void prepare(typename T::Corner corner) {
    corner_ = corner;
    CK_UNROLL
    for (int i = 0; i < 2 * T::kSlabs; ++i)
      starts_[i / 2][i % 2] = epilogue_.row_starts(corner.top + row(i / 2, i), corner.batch);
    CK_UNROLL
    for (int i = 0; i < kEarlyGate * T::kSlabs * kPairs; i += 2)
      gates_[i / kPairs][i % kPairs / 2] = load_tail(i / kPairs, i % kPairs).gate;
  }

  // `at` is the ring's place after the tile's operands, and is moved past its boxes.
  CK_INLINE void write(const Accumulators& acc, const typename T::Terms& terms,
                       Cursor<T::kStages>& at) {
    CK_UNROLL
    for (int batch = 0; batch < T::kBatches; ++batch) {
      Cursor<T::kStages> places[most(T::kBoxed, 1)];
      CK_UNROLL
      for (int i = 0; i < T::kBoxed; ++i) {
        const int box = batch * T::kBoxed + i;
        if (box % T::kBoxesInStage == 0) shared_.operands.await_full(at);
        places[i] = at;
        if (ends_stage(box)) at.advance();
      }
      CK_UNROLL
      for (int slab = 0; slab < T::kSlabs; ++slab)
        write_batch(acc[slab], terms, places, batch, slab);
      CK_UNROLL
      for (int i = 0; i < T::kBoxed; ++i) {
        if (!ends_stage(batch * T::kBoxed + i)) continue;
        publish_shared();
        __syncwarp();
        shared_.release(places[i].stage);
      }
    }
    holding_ = T::kHeld > 0;
  }

  // All blocks end their tiles at about the same time, so the buffers drain slowly. The last
  // batches wait in registers, to be sent during the next tile.
  CK_INLINE void send_held() {
    if (!holding_) return;
    CK_UNROLL
    for (int i = 0; i < T::kHeld; ++i) send_first(held_[i], kFirstHeld + i);
    holding_ = false;
  }

  CK_INLINE void close() {
    send_held();
    if (T::kBuffers && elected()) await_stores<0>();
  }

 private:
  static constexpr int width(int batch) { return least(T::kResults - 64 * batch, 64); }
  static constexpr bool ends_stage(int box) {
    return (box + 1) % T::kBoxesInStage == 0 || box + 1 == T::kBoxes;
  }

  // A lane's pairs are numbered like its accumulators: down its two rows, then across.
  CK_INLINE int row(int slab, int pair) const {
    return down_ + 64 * slab + pair % 2 * 8 + threadIdx.x % 32 / 4;
  }
  static CK_INLINE int column(int pair) { return pair / 2 * 8 + threadIdx.x % 4 * 2; }

  CK_INLINE int bottom() const { return P::kGroupsRows ? corner_.bottom : epilogue_.p.product.m; }

  CK_INLINE Tail load_tail(int slab, int pair) const {
    const int count = epilogue_.columns_from(corner_.first);
    return epilogue_.tail(starts_[slab][pair % 2], corner_.first, column(pair), count);
  }

  CK_INLINE void write_batch(const typename P::Sum* acc, const typename T::Terms& terms,
                             const Cursor<T::kStages>* places, int batch, int slab) {
    const int lane = threadIdx.x % 32, count = epilogue_.columns_from(corner_.first);
    const int index = batch * T::kSlabs + slab, pairs = width(batch) / 4;
    const auto column_words = [&](int pair, int i) {
      typename Finisher::ColumnWords words;
      CK_UNROLL
      for (int w = 0; w < T::kColumnWords; ++w) {
        const float4 four = terms.columns[w][pair / 4 * 4 + lane % 4];
        words.at[w] = pair / 2 % 2 ? i ? four.w : four.z : i ? four.y : four.x;
      }
      return words;
    };

    u32 boxed[most(T::kBoxed, 1)][16];
    CK_UNROLL
    for (int i = 0; i < 4 * T::kBoxed; ++i) {
      const u32 box = shared_.box(places[i / 4].stage, batch * T::kBoxed + i / 4);
      const u32 place = swizzled<128>(lane % 16, i % 4 * 2 + lane / 16) + (down_ + 64 * slab) * 128;
      if (i % 4 * 4 < pairs) load_matrices(boxed[i / 4] + i % 4 * 4, box + place);
    }
    Tail tails[16];  // all loaded first, since a store may alias them
    CK_UNROLL
    for (int i = 0; i < 16; ++i) {
      if (i >= pairs) continue;
      auto& tail = tails[i] = load_tail(slab, 16 * batch + i);
      if constexpr (kEarlyGate) tail.gate = gates_[slab][8 * batch + i / 2];
      if constexpr (T::kBoxedGate) tail.gate.words[0] = boxed[0][i];
      if constexpr (T::kBoxedResidual) tail.residual.words[0] = boxed[T::kBoxedGate][i];
    }
    if (kEarlyGate && __any_sync(kAllLanes, starts_[slab][0].gate != starts_[slab][1].gate)) {
      CK_UNROLL
      for (int i = 1; i < 16; i += 2) {
        if (i < pairs) tails[i].gate = load_tail(slab, 16 * batch + i).gate;
      }
    }

    u32 words[Function::kResults][16];
    CK_UNROLL
    for (int i = 0; i < 16; ++i) {
      if (i >= pairs) continue;
      const int pair = 16 * batch + i;
      const auto& starts = starts_[slab][i % 2];
      typename Finisher::RowWords row_words;
      CK_UNROLL
      for (int w = 0; w < T::kRowWords; ++w) row_words.at[w] = terms.rows[w][row(slab, i)];
      const auto two =
          epilogue_.finish([&](int half, int j) { return acc[2 * (pair + half * kPairs) + j]; },
                           [&](int half, int j) { return column_words(pair + half * kPairs, j); },
                           row_words, tails[i], starts, corner_.first + column(pair));
      const int existing = corner_.top + row(slab, i) < bottom() ? count : 0;
      if constexpr (T::kBuffers) {
        (index < kFirstHeld ? words[0] : held_[index - kFirstHeld])[i] =
            word_of<typename P::Y, 0>(two);
      } else {
        epilogue_.store_first(starts, corner_.first, column(pair), existing, two);
      }
      Function::for_each_other(epilogue_.p, [&](auto other) {
        using Other = decltype(other);
        if constexpr (kBoxes<Other>) {
          words[Other::kIndex + 1][i] = word_of<typename Other::Y, Other::kIndex + 1>(two);
        } else {
          epilogue_.template store_other<Other>(starts, corner_.first, column(pair), existing, two);
        }
      });
    }
    if (T::kBuffers && index < kFirstHeld) send_first(words[0], index);
    Function::for_each_other(epilogue_.p, [&](auto other) {
      if constexpr (kBoxes<decltype(other)>) {
        send(words[other.kIndex + 1], index, Function::array(epilogue_.p, other.kIndex), *other.map,
             *other.rest_map);
      }
    });
  }

  template <class Other>
  static constexpr bool kBoxes = Other::kBoxed && T::kBuffers && !T::kLooseResults;

  template <class O, int Index>
  static CK_INLINE u32 word_of(const typename Finisher::Results& two) {
    return same_bits<u32>(rounded<typename O::Element>(two.first.at[Index], two.second.at[Index]));
  }

  CK_INLINE void send_first(const u32* words, int index) {
    send(words, index, epilogue_.p.y, epilogue_.p.y_map, epilogue_.p.y_rest_map);
  }

  CK_INLINE void send(const u32* words, int index, const Array& array, const TensorMap& whole_map,
                      const TensorMap& rest_map) {
    const int lane = threadIdx.x % 32, batch = index / T::kSlabs;
    const u32 buffer = buffers_ + next_ * kBufferBytes;
    next_ = next_ + 1 < T::kBuffers ? next_ + 1 : 0;
    if (elected()) await_stores<most(T::kBuffers - 1, 0)>();
    __syncwarp();
    // A box would write over the next group's rows.
    const bool cut = P::kGroupsRows && corner_.top + down_ + index % T::kSlabs * 64 + 16 > bottom();
    const bool whole =
        width(batch) == 64 || T::kLooseResults || cut;  // a narrower box has no swizzle
    CK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int chunk = 2 * i + lane / 16;
      const u32 place =
          whole ? swizzled<128>(lane % 16, chunk) : lane % 16 * 2 * width(batch) + 16 * chunk;
      if (16 * i < width(batch)) store_matrices(buffer + place, words + 4 * i);
    }
    if constexpr (T::kLooseResults) return copy_out(buffer, batch, index % T::kSlabs);
    if (cut) {
      if (elected()) commit_stores();  // so that each buffer has a group to wait for
      return copy_out(buffer, batch, index % T::kSlabs);
    }
    publish_shared();
    __syncwarp();
    if (elected()) {
      const TensorMap& map = whole ? whole_map : rest_map;
      const int column = corner_.first + 64 * batch,
                row = corner_.top + down_ + index % T::kSlabs * 64;
      if constexpr (P::kBatched) {
        const int2 place = T::batch_place(epilogue_.p.product, array, corner_.batch);
        store_box(map, int4{column, row, place.x, place.y}, buffer);
      } else {
        store_box(map, column, row, buffer);
      }
      commit_stores();
    }
  }

  // Lanes go along a row, so that a store fills most of the sectors that it touches.
  CK_INLINE void copy_out(u32 buffer, int batch, int slab) const {
    constexpr int kLength = P::Y::kAccess == Access::kPacked ? 2 : 1;
    using Piece = Either<kLength == 2, u32, u16>;
    const Linear& p = epilogue_.p;
    const int top = corner_.top + down_ + 64 * slab, rows = bottom() - top;
    if (P::kGroupsRows && rows <= 0) return;
    const int own = threadIdx.x % 32 * kLength, first = corner_.first + 64 * batch;
    const int count = min(int(p.product.n) - first, width(batch));
    const char* const from = static_cast<const char*>(__cvta_shared_to_generic(buffer));
    char* to = epilogue_.row_starts(top, corner_.batch).y + 2 * i64{first + own};
    __syncwarp();
    _Pragma("unroll 8") for (int row = 0; row < 16; ++row, to += p.y.strides[0]) {
      CK_UNROLL
      for (int i = 0; i < 64; i += 32 * kLength) {
        const u32 place = swizzled<128>(row, (own + i) / 8) + own % 8 * 2;
        const Piece piece = *reinterpret_cast<const Piece*>(from + place);
        if (row < rows && own + i < count) *reinterpret_cast<Piece*>(to + 2 * i) = piece;
      }
    }
  }

  const Finisher epilogue_;
  const typename T::Storage& shared_;
  const u32 buffers_;
  const int down_;
  int next_ = 0;
  typename T::Corner corner_;
  typename Finisher::RowStarts starts_[T::kSlabs][2];
  decltype(Tail::gate) gates_[T::kSlabs][kPairs / 2];
  bool holding_ = false;
  u32 held_[most(T::kHeld, 1)][16];
};

}  // namespace ck::linear
