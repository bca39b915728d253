// Reproducible moments from one read. The twin is in binned_products.py.
//
// The products of values, partners and weights are formed exactly, and go into binned sums. A large
// mean then does no harm, since the one subtraction that cancels is made on the sums' digits.
#pragma once

#include "binned.cuh"
#include "deviations.cuh"

namespace mgreduce {

// A number as the sum of its parts, times 2^exponent. With the exponent apart, nothing overflows.
template <int Parts>
struct Expansion {
  double parts[Parts];
  int exponent;

  // Each product of two parts gives its rounded value, and what the rounding lost.
  template <int Others>
  MG_INLINE auto times(const Expansion<Others>& other) const {
    Expansion<2 * Parts * Others> product;
    product.exponent = exponent + other.exponent;
#pragma unroll
    for (int i = 0; i < Parts * Others; ++i) {
      const double a = parts[i / Others], b = other.parts[i % Others];
      product.parts[2 * i] = a * b;
      product.parts[2 * i + 1] = fma(a, b, -(a * b));
    }
    return product;
  }
};

// An exponent so low that a product with a factor of 0 never raises the bins, and one so high that
// a factor that isn't finite shows in the product's, whatever the other two are.
constexpr int exponent_of_zero = -(1 << 13), exponent_of_not_finite = 1 << 16;

// Its parts lie within (-1, 1), and have one sign.
template <class T>
MG_INLINE auto expansion_of(T x) {
  const double rounded = convert<double>(x);
  const int field = greater(int(bit_cast<u64>(rounded) >> 52 & 0x7ff), 1);
  const int exponent = field == 0x7ff ? exponent_of_not_finite
                       : rounded == 0 ? exponent_of_zero
                                      : field - 1022;
  const double scale = power_of_two(1024 - lesser(field, 0x7fe));
  if constexpr (exceeds_double<T>) {
    const T low = x % 2048;
    return Expansion<2>{{double(x - low) * scale / 4, double(low) * scale / 4}, exponent};
  } else {
    return Expansion<1>{{rounded * scale / 4}, exponent};
  }
}

// Adds each value times its partner, if `Paired`, and times any weight. Infinities count as NaN.
template <class Sum, bool Paired>
struct BinnedProducts : Sum {
  template <class Batch>
  MG_INLINE void add(const Batch& batch) {
    typename Batch::Value values[Batch::size]{};
    decltype(batch.partner(0)) partners[Batch::size]{};
    double weights[Batch::size]{};
    const auto product = [&](int i) {
      const auto unweighted = times_if<Paired>(expansion_of(values[i]), partners[i]);
      return times_if<Batch::weighted>(unweighted, weights[i]);
    };
    int highest = exponent_of_zero;
#pragma unroll
    for (int i = 0; i < Batch::size; ++i) {
      const auto valid_or_zero = [&](auto x) { return batch.valid(i) ? x : decltype(x){}; };
      values[i] = valid_or_zero(batch.value(i));
      partners[i] = valid_or_zero(batch.partner(i));
      weights[i] = valid_or_zero(batch.weight(i));
      highest = greater(highest, product(i).exponent);
    }
    if (highest > exponent_of_not_finite / 2) {
      this->flags = Sum::nan;
      return;
    }
    const int excess = highest - (Sum::bits - 1) - this->top_exponent();
    if (excess > 0) this->raise_to(this->lowest + (excess + Sum::bits - 1) / Sum::bits);
    // Each turn is long, so unrolling them would only cost time to compile.
#pragma unroll 1
    for (int i = 0; i < Batch::size; ++i) {
      const auto exact = product(i);
      // A product 400 bits below the top bin has no digit in any.
      const int shift = greater(exact.exponent - this->top_exponent(), -400);
      this->add_digits(exact.parts, power_of_two(shift));
    }
  }

  template <bool Wanted, class Exact, class T>
  static MG_INLINE auto times_if(const Exact& exact, T factor) {
    if constexpr (Wanted) {
      return exact.times(expansion_of(factor));
    } else {
      return exact;
    }
  }
};

// The exact product of two sums, by long multiplication. All bases are multiples of 22 bits.
template <int Limbs, int BaseA, int BaseB>
MG_INLINE auto long_product(const BinnedSum<Limbs, BaseA>& a, const BinnedSum<Limbs, BaseB>& b) {
  constexpr int bits = 22, base = -2 * 3234;
  BinnedSum<2 * Limbs + 3, base> product{};
  const auto ours = a.digits(), theirs = b.digits();
#pragma unroll
  for (int i = 0; i < Limbs + 2; ++i) {
#pragma unroll
    for (int j = 0; j < Limbs + 2; ++j) product.limbs[i + j] += i64(ours[i]) * theirs[j];
  }
  product.lowest = a.lowest + b.lowest + (BaseA + BaseB - base) / bits;
  return product;
}

// Takes two steps, since the exponent may lie beyond a double's.
MG_INLINE double times_power_of_two(double x, int exponent) {
  const int bounded = lesser(greater(exponent, -2044), 2044), half = bounded >> 1;
  return x * power_of_two(half) * power_of_two(bounded - half);
}

template <class Above, class Below>
MG_INLINE double quotient_of_sums(const Above& above, const Below& below) {
  const double divisor = below.in_top_units();
  return times_power_of_two(above.in_top_units() / (divisor == 0 ? 1 : divisor),
                            above.top_exponent() - below.top_exponent());
}

// A count, or the sum of the weights, as a binned sum.
template <int Limbs, class Total>
MG_INLINE auto binned_total(const Total& total) {
  if constexpr (same<decltype(total.value()), i64>) {
    return BinnedSum<Limbs, -22 * (Limbs - 1)>{{total.value()}};
  } else {
    return total;
  }
}

// The sum of products of deviations from the means: (total * xy - x * y) / total. It is too long to
// compile anew wherever a kernel writes a result.
template <class Total, class X, class Y, class XY>
__device__ __noinline__ double centred_products(Total total, X x, Y y, XY xy) {
  constexpr int limbs = sizeof(x.limbs) / 8;
  const auto weight = binned_total<limbs>(total);
  auto difference = long_product(weight, xy), of_means = long_product(x, y);
  of_means.raise_to(difference.lowest);
#pragma unroll
  for (i64& limb : of_means.limbs) limb = -limb;
  difference.merge(of_means);
  if (weight.flags | x.flags | y.flags | xy.flags) return not_a_number();
  if constexpr (!same<decltype(total.value()), i64>) {
    // Light weights lose digits, and so leave a constant with a difference up to this large.
    const double noise = fabs(of_means.in_top_units()) * power_of_two(46 - 22 * (limbs - 1));
    if (fabs(difference.in_top_units()) <= noise) return 0;
  }
  return quotient_of_sums(difference, weight);
}

}  // namespace mgreduce
