// Minima, maxima and where they lie. The twins are in extremum.py.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

// Values are compared as unsigned ranks, where the highest wins. That puts -0 below +0 and NaN
// above all, and leaves 0 to mean the worst value, or none.
template <class T, bool Largest>
struct Ranking {
  using Rank = Either<sizeof(T) == 8, u64, u32>;
  using Bits = Either<sizeof(T) == 1, u8, Either<sizeof(T) == 2, u16, Rank>>;

  static constexpr Rank sign = Rank(1) << (8 * sizeof(T) - 1), all = sign | (sign - 1);
  static constexpr bool is_signed = same<T, i8> || same<T, i16> || same<T, i32> || same<T, i64>;

  static MG_INLINE Rank rank(T x) {
    Rank ascending = bit_cast<Bits>(x);
    if constexpr (is_float<T>) {
      ascending ^= ascending & sign ? all : sign;
    } else if constexpr (is_signed) {
      ascending ^= sign;
    }
    return is_nan(x) ? all : Largest ? ascending : ascending ^ all;
  }
};

template <class T, bool Largest>
struct ArgExtremum {
  using Order = Ranking<T, Largest>;

  u64 rank;
  u64 earliness;  // the index's complement, so that the first of equals wins and 0 means none

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    typename Order::Rank ranks[Batch::size], best = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      ranks[i] = batch.valid(i) ? Order::rank(without_negative_zero(batch.value(i))) : 0;
      best = greater(best, ranks[i]);
    }
    if (best < typename Order::Rank(rank)) return;
    u64 first = ~u64(0);
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      if (batch.valid(i) && ranks[i] == best) first = lesser(first, u64(batch.index(i)));
    }
    merge({best, ~first});
  }

  MG_INLINE void merge(const ArgExtremum& other) {
    if (other.rank > rank || (other.rank == rank && other.earliness > earliness)) *this = other;
  }

  MG_INLINE i64 value() const { return i64(~earliness); }

  // NumPy's argmax sees the two zeros as a tie.
  static MG_INLINE T without_negative_zero(T x) {
    if constexpr (same<T, Half>) {
      return x.bits == 0x8000 ? Half{} : x;
    } else if constexpr (is_float<T>) {
      return x + T(0);
    } else {
      return x;
    }
  }
};

}  // namespace mgreduce
