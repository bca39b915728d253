// Keys: unsigned integers that sort as the values do. The twin is in keys.py.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

// Values are compared as unsigned ranks, where the highest wins. That puts -0 below +0 and NaN
// above all, and leaves 0 to mean the worst value, or none.
template <class T, bool Largest>
struct Ranking {
  using Rank = Either<sizeof(T) == 8, u64, u32>;
  using Stored = u64;
  using Bits = Either<sizeof(T) == 1, u8, Either<sizeof(T) == 2, u16, Rank>>;

  static constexpr Rank sign = Rank(1) << (8 * sizeof(T) - 1), all = sign | (sign - 1);

  static MG_INLINE Rank rank(T x) {
    if constexpr (same<T, float> && Largest) return rank_of_number(with_highest_nan(x));
    return is_nan(x) ? all : rank_of_number(x);
  }

  static MG_INLINE Rank rank_of_number(T x) {
    Rank ascending = bit_cast<Bits>(x);
    if constexpr (is_float<T>) {
      ascending ^= (-(ascending >> (8 * sizeof(T) - 1)) & all) | sign;
    } else if constexpr (is_signed<T>) {
      ascending ^= sign;
    }
    return Largest ? ascending : ascending ^ all;
  }

  // For floats, both NaN's rank and 0 come back as NaN.
  static MG_INLINE T value(Rank rank) {
    Rank bits = Largest ? rank : rank ^ all;
    if constexpr (same<T, bool>) {
      return bits & 1;
    } else {
      if constexpr (is_float<T>) bits ^= bits & sign ? sign : all;
      if constexpr (is_signed<T>) bits ^= sign;
      return bit_cast<T>(Bits(bits));
    }
  }
};

}  // namespace mgreduce
