// A few neighbouring elements in registers, moved to and from memory in chunks of up to 16 bytes.
#pragma once

#include "ck/numbers.cuh"

namespace ck {

template <int Bytes>
CK_INLINE void load_chunk(u32* words, const char* from) {
  if constexpr (Bytes == 16) {
    const uint4 chunk = *reinterpret_cast<const uint4*>(from);
    words[0] = chunk.x, words[1] = chunk.y, words[2] = chunk.z, words[3] = chunk.w;
  } else if constexpr (Bytes == 8) {
    const uint2 chunk = *reinterpret_cast<const uint2*>(from);
    words[0] = chunk.x, words[1] = chunk.y;
  } else {
    words[0] = *reinterpret_cast<const u32*>(from);
  }
}

template <int Bytes>
CK_INLINE void store_chunk(char* to, const u32* words) {
  // Written in PTX since the compiler may split a vector store whose path joins scalar ones.
  const u64 address = __cvta_generic_to_global(to);
  if constexpr (Bytes == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else if constexpr (Bytes == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else if constexpr (Bytes == 4) {
    *reinterpret_cast<u32*>(to) = words[0];
  } else if constexpr (Bytes == 2) {
    *reinterpret_cast<u16*>(to) = words[0];
  } else {
    *reinterpret_cast<u8*>(to) = words[0];
  }
}

// In PTX, or the compiler may choose between two addresses and so leave the registers.
CK_INLINE u32 either(bool first, u32 a, u32 b) {
  asm("slct.b32.s32 %0, %1, %0, %2;" : "+r"(a) : "r"(b), "r"(-first));
  return a;
}

// Store the first `count` of 2 · Half bytes, or with `FromEnd` the last, in one piece for each bit
// of `count`, down to pieces of `Least`. Every partial store costs the L2 cache as much as a whole.
template <int Half, int Least, bool FromEnd>
CK_INLINE void store_some(char* to, const u32* words, int count) {
  constexpr int kWords = (Half + 3) / 4;
  const bool piece = count & Half, goes_on_low = piece == FromEnd;
  u32 high[kWords], rest[kWords];
  CK_UNROLL
  for (int i = 0; i < kWords; ++i) {
    high[i] = Half < 4 ? words[0] >> 8 * Half % 32 : words[i + Half / 4];
    rest[i] = either(goes_on_low, words[i], high[i]);
  }
  if (piece) store_chunk<Half>(FromEnd ? to + Half : to, FromEnd ? high : words);
  if constexpr (Half > Least)
    store_some<Half / 2, Least, FromEnd>(goes_on_low ? to : to + Half, rest, count);
}

template <class To, class From>
CK_INLINE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

// One element, whose address need not be a multiple of its size unless `Aligned`.
template <class T, bool Aligned>
CK_INLINE T load_element(const char* from) {
  if constexpr (Aligned) return *reinterpret_cast<const T*>(from);
  T element;
  memcpy(&element, from, sizeof(T));
  return element;
}

template <class T, bool Aligned>
CK_INLINE void store_element(char* to, T element) {
  if constexpr (Aligned) {
    *reinterpret_cast<T*>(to) = element;
  } else {
    memcpy(to, &element, sizeof(T));
  }
}

// N elements of type T. Index it only with constants, or it leaves the registers.
template <class T, int N>
struct Pack {
  static constexpr int kSize = sizeof(T);
  static constexpr int kBytes = N * kSize;
  static constexpr int kWords = kBytes / 4;
  static constexpr int kChunk = kBytes < 16 ? kBytes : 16;  // and the alignment that it needs
  static_assert(kBytes % kChunk == 0 && kChunk >= 4);

  u32 words[kWords];

  CK_INLINE T element(int i) const {
    if constexpr (kSize == 8) {
      return same_bits<T>(u64{words[2 * i + 1]} << 32 | words[2 * i]);
    } else if constexpr (kSize == 4) {
      return same_bits<T>(words[i]);
    } else if constexpr (kSize == 2) {
      return same_bits<T>(static_cast<u16>(words[i / 2] >> i % 2 * 16));
    } else {
      return same_bits<T>(static_cast<u8>(words[i / 4] >> i % 4 * 8));
    }
  }

  CK_INLINE auto operator[](int i) const {
    if constexpr (kSame<T, bf16>) {
      // Volatile, so that the compiler upcasts again instead of keeping twice the registers.
      u32 bits;
      if (i % 2) {
        asm volatile("and.b32 %0, %1, 0xffff0000;" : "=r"(bits) : "r"(words[i / 2]));
      } else {
        asm volatile("shl.b32 %0, %1, 16;" : "=r"(bits) : "r"(words[i / 2]));
      }
      return __uint_as_float(bits);
    } else if constexpr (kSame<T, f16>) {
      float wide;
      asm volatile("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(element(i).bits));
      return wide;
    } else {
      return widen(element(i));
    }
  }

  // The element must be zero before.
  CK_INLINE void insert(int i, T x) {
    if constexpr (kSize == 8) {
      words[2 * i] = static_cast<u32>(same_bits<u64>(x));
      words[2 * i + 1] = static_cast<u32>(same_bits<u64>(x) >> 32);
    } else if constexpr (kSize == 4) {
      words[i] = same_bits<u32>(x);
    } else if constexpr (kSize == 2) {
      words[i / 2] |= u32{same_bits<u16>(x)} << i % 2 * 16;
    } else {
      words[i / 4] |= u32{same_bits<u8>(x)} << i % 4 * 8;
    }
  }

  // Round `value(0)` to `value(N - 1)` to T.
  template <class Values>
  static CK_INLINE Pack of(Values value) {
    Pack pack{};
    if constexpr (kSmallFloat<T>) {
      CK_UNROLL
      for (int i = 0; i < N; i += 2) {
        const u32 pair = narrow_pair<T>(value(i), value(i + 1));
        pack.words[i * kSize / 4] |= pair << i * kSize % 4 * 8;
      }
    } else if constexpr (kSize == 1) {
      const auto byte = [&](int i) -> u32 {
        // An integer wraps, so its low byte is taken as it is.
        if constexpr (kSame<decltype(value(0)), int> && !kSame<T, boolean>) return value(i);
        return same_bits<u8>(narrow<T>(value(i)));
      };
      CK_UNROLL
      for (int i = 0; i < N; i += 4) {
        const u32 low = __byte_perm(byte(i), byte(i + 1), 0x40);
        pack.words[i / 4] = __byte_perm(low, __byte_perm(byte(i + 2), byte(i + 3), 0x40), 0x5410);
      }
    } else {
      CK_UNROLL
      for (int i = 0; i < N; ++i) pack.insert(i, narrow<T>(value(i)));
    }
    return pack;
  }

  // Replace the elements below `low` and from `high` on with those of `other`.
  CK_INLINE void keep(int low, int high, const Pack& other) {
    const auto ones_from = [](int bit) { return __funnelshift_lc(0, ~0u, max(bit, 0)); };
    CK_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const u32 mask = ones_from(8 * kSize * low - 32 * i) & ~ones_from(8 * kSize * high - 32 * i);
      words[i] = (words[i] & mask) | (other.words[i] & ~mask);
    }
  }

  CK_INLINE void load(const char* from) {
    CK_UNROLL
    for (int at = 0; at < kBytes; at += kChunk) load_chunk<kChunk>(words + at / 4, from + at);
  }

  CK_INLINE void store(char* to) const {
    CK_UNROLL
    for (int at = 0; at < kBytes; at += kChunk) store_chunk<kChunk>(to + at, words + at / 4);
  }
};

// The aligned chunks around a vector that starts `shift` bytes into the first of them.
template <class T, int N>
struct Window {
  using Inner = Pack<T, N>;
  static constexpr int kChunk = Inner::kChunk;
  static constexpr int kBytes = Inner::kBytes + kChunk;

  u32 words[kBytes / 4];

  CK_INLINE void load(const char* aligned) {
    CK_UNROLL
    for (int at = 0; at < kBytes; at += kChunk) load_chunk<kChunk>(words + at / 4, aligned + at);
  }

  template <int Words>
  CK_INLINE void skip(bool wanted) {
    CK_UNROLL
    for (int i = 0; i + Words < kBytes / 4; ++i)
      words[i] = either(wanted, words[i + Words], words[i]);
  }

  CK_INLINE Inner pack(int shift) const {
    Window moved = *this;
    if constexpr (kChunk > 8) moved.template skip<2>(shift & 8);
    if constexpr (kChunk > 4) moved.template skip<1>(shift & 4);
    Inner inner;
    CK_UNROLL
    for (int i = 0; i < Inner::kWords; ++i) {
      inner.words[i] = sizeof(T) < 4
                           ? __funnelshift_r(moved.words[i], moved.words[i + 1], 8 * shift)
                           : moved.words[i];
    }
    return inner;
  }
};

}  // namespace ck
