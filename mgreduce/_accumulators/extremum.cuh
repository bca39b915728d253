// Minima, maxima and where they lie. The twins are in extremum.py.
#pragma once

#include "keys.cuh"
#include "subtotal.cuh"

namespace mgreduce {

// NumPy's argmax sees the two zeros as a tie.
template <class T>
MG_INLINE T without_negative_zero(T x) {
  if constexpr (is_complex<T>) {
    return x + T{};
  } else if constexpr (same<T, Half>) {
    return x.bits == 0x8000 ? Half{} : x;
  } else if constexpr (is_float<T>) {
    return x + T(0);
  } else {
    return x;
  }
}

// As in NumPy, complex numbers go by their real parts, and then by their imaginary ones.
template <class Real, bool Largest>
struct Ranking<Complex<Real>, Largest> {
  using Parts = Ranking<Real, Largest>;

  struct Rank {
    u64 real, imag;

    MG_INLINE bool operator==(Rank z) const { return (real == z.real) & (imag == z.imag); }
    MG_INLINE bool operator<(Rank z) const {
      if constexpr (sizeof(Real) == 4) return (real << 32 | imag) < (z.real << 32 | z.imag);
      return (real < z.real) | ((real == z.real) & (imag < z.imag));
    }
  };
  using Stored = Rank;

  static MG_INLINE Rank rank(Complex<Real> z) {
    const auto real = Parts::rank_of_number(without_negative_zero(z.real));
    const auto imag = Parts::rank_of_number(z.imag);
    const auto nan = (z.real != z.real) | (z.imag != z.imag) ? Parts::all : 0;
    return {real | nan, imag | nan};
  }

  static MG_INLINE Complex<Real> value(Rank rank) {
    return {Parts::value(rank.real), Parts::value(rank.imag)};
  }
};

// The highest rank among a batch's valid values.
template <bool Largest, class Batch>
MG_INLINE auto highest_rank(const Batch& batch) {
  using T = typename Batch::Value;
  using Order = Ranking<T, Largest>;
  using Rank = typename Order::Rank;
  if constexpr (is_float<T> && Batch::size > 4) {
    // Both ends and any NaN are among these three, which cost less to find than every rank.
    using Signed = Either<sizeof(T) == 8, i64, Either<sizeof(T) == 4, i32, i16>>;
    using Bits = typename Order::Bits;
    const T worst = convert<T>(Largest ? -infinity() : infinity());
    Signed signed_most = Signed(Order::sign);
    Bits most = 0, least = Order::all;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      const Bits bits = bit_cast<Bits>(batch.value_or(i, worst));
      signed_most = greater(signed_most, Signed(bits));
      most = greater(most, bits);
      least = lesser(least, bits);
    }
    const Rank ends = greater(Order::rank(bit_cast<T>(most)), Order::rank(bit_cast<T>(least)));
    return batch.count() ? greater(ends, Order::rank(bit_cast<T>(signed_most))) : Rank{};
  } else if constexpr (!is_float<T> && !is_complex<T>) {
    using Number = Either<sizeof(T) < 4, i32, T>;
    const T worst = Order::value(0);
    Number best = worst;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      const Number x = integer_or(batch, i, worst);
      best = Largest ? greater(best, x) : lesser(best, x);
    }
    return !same<T, bool> || batch.count() ? Order::rank(T(best)) : Rank{};
  } else {
    Rank best{};
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      best = greater(best, batch.valid(i) ? Order::rank(batch.value(i)) : Rank{});
    }
    return best;
  }
}

// A float16 is ranked in half the instructions as a float32, whose low bits it leaves clear.
template <bool Largest>
struct HalfRanking {
  using Wide = Ranking<float, true>;
  static constexpr u32 spare = 0x1fff;

  // With a `zero` of +0 the two zeros tie, and with -0 they don't.
  static MG_INLINE u32 rank(Half x, float zero) {
    return Wide::rank((Largest ? convert<float>(x) : -convert<float>(x)) + zero);
  }

  static MG_INLINE u32 narrowed(u32 rank, float zero) {
    const float x = bit_cast<float>(bit_cast<u32>(Wide::value(rank)) & ~spare);
    return rank ? Ranking<Half, Largest>::rank(convert<Half>((Largest ? x : -x) + zero)) : 0;
  }
};

template <class T, bool Largest>
struct Extremum {
  using Order = Ranking<T, Largest>;
  using Rank = typename Order::Rank;

  typename Order::Stored rank;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    if constexpr (Batch::is_first) {
      *this = state_of<Subtotal<Extremum, T>>(batch);
    } else {
      rank = greater(Rank(rank), highest_rank<Largest>(batch));
    }
  }

  MG_INLINE void merge(const Extremum& other) { rank = greater(Rank(rank), Rank(other.rank)); }
  MG_INLINE T value() const { return Order::value(Rank(rank)); }
};

template <class T, bool Largest>
struct Subtotal<Extremum<T, Largest>, T> {
  typename Ranking<T, Largest>::Rank rank;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    if constexpr (same<T, Half>) {
#pragma unroll
      for (int i = 0; i < Batch::size; ++i) {
        const u32 candidate = HalfRanking<Largest>::rank(batch.value(i), -0.0f);
        rank = greater(rank, candidate & -u32(batch.valid(i)));
      }
    } else {
      rank = greater(rank, highest_rank<Largest>(batch));
    }
  }

  MG_INLINE Extremum<T, Largest> settled() const {
    if constexpr (same<T, Half>) return {HalfRanking<Largest>::narrowed(rank, -0.0f)};
    return {rank};
  }
};

template <class T, bool Largest>
struct ArgExtremum {
  using Order = Ranking<T, Largest>;
  using Rank = typename Order::Rank;

  typename Order::Stored rank;
  u64 earliness;  // the index's complement, so that the first of equals wins and 0 means none

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    if constexpr (sizeof(T) <= 2) {
      if (batch.ascending()) return add_packed(batch);
    }
    const T leader = without_negative_zero(Order::value(highest_rank<Largest>(batch)));
    const Rank best = Order::rank(leader);
    if (best < Rank(rank)) return;

    // If any valid value is NaN, so is the leader.
    const auto wins = [&](int i) {
      return batch.valid(i) & (equal(batch.value(i), leader) | is_nan(batch.value(i)));
    };
    u64 first = ~u64(0);
    if (batch.ascending()) {
      int winner = -1;
#pragma unroll
      for (int i = Batch::size - 1; i >= 0; --i) {
        if (wins(i)) winner = i;
      }
      if (winner >= 0) first = batch.index(winner);
    } else {
#pragma unroll
      for (int i = 0; i < Batch::size; ++i) {
        if (wins(i)) first = lesser(first, u64(batch.index(i)));
      }
    }
    if (~first) merge({best, ~first});
  }

  // Narrow values tie too often to look for the winner afterwards, and leave room for its place.
  template <class Batch>
  MG_INLINE void add_packed(const Batch& batch) {
    constexpr u32 places = HalfRanking<Largest>::spare;
    u32 best = 0;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      u32 key;
      if constexpr (same<T, Half>) {
        key = HalfRanking<Largest>::rank(batch.value(i), 0.0f) & ~places;
      } else {
        key = (Order::rank(T{}) + (Largest ? 1 : -1) * integer_or(batch, i, 0)) * (places + 1);
      }
      best = greater(best, (key + (places - i)) & -u32(batch.valid(i)));
    }
    const Rank leader =
        same<T, Half> ? HalfRanking<Largest>::narrowed(best, 0.0f) : best / (places + 1);
    if (best) merge({leader, ~u64(batch.index(~best & places))});
  }

  MG_INLINE void merge(const ArgExtremum& other) {
    const Rank mine = Rank(rank), theirs = Rank(other.rank);
    if ((mine < theirs) | ((mine == theirs) & (earliness < other.earliness))) {
      *this = {theirs, other.earliness};
    }
  }

  MG_INLINE i64 value() const { return i64(~earliness); }
};

// One more than the highest index of an element that counts.
struct Reach {
  i64 end;

  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) end = greater(end, batch.valid(i) ? batch.index(i) + 1 : 0);
  }

  MG_INLINE void merge(const Reach& other) { end = greater(end, other.end); }
  MG_INLINE i64 value() const { return end; }
};

}  // namespace mgreduce
