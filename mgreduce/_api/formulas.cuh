// Formulas turn finished states into results. The twins are in formulas.py.
#pragma once

#include "binned_products.cuh"
#include "comoments.cuh"

namespace mgreduce {

struct alignas(8) ValueOf {
  template <class Accumulator>
  MG_INLINE auto apply(const Accumulator& state) const {
    return state.value();
  }
};

// The value once `initial`, as a state, has joined in.
template <class Accumulator>
struct Seeded {
  Accumulator seed;

  MG_INLINE auto apply(Accumulator state) const {
    state.merge(seed);
    return state.value();
  }
};

// `fill` where fewer than `least` elements count.
template <class T, class Inner, class Own>
struct Filled {
  i64 least;
  T fill;
  Inner inner;

  template <class Counted, class... States>
  MG_INLINE T apply(const Counted& counted, const States&... states) const {
    // With no branch around this, a GPU works on several results at once.
    const T value = convert<T>(convert<Own>(inner.apply(states...)));
    return counted.value() < least ? fill : value;
  }
};

// A sum over a count or a sum of weights.
struct alignas(8) Ratio {
  template <class Sum, class Total>
  MG_INLINE auto apply(const Sum& sum, const Total& total) const {
    if constexpr (same<decltype(sum.value()), double> && same<decltype(total.value()), i64>) {
      return over_count(sum.value(), total.value());
    } else {
      return divide(widen(sum.value()), widen(total.value()));
    }
  }

  static MG_INLINE double divide(double x, double y) { return x / (y == 0 ? not_a_number() : y); }

  // As in NumPy, an infinite part turns the other one into NaN.
  static MG_INLINE Complex<double> divide(Complex<double> x, double y) {
    return divide(x, Complex<double>{y, 0});
  }

  static MG_INLINE Complex<double> divide(Complex<double> x, Complex<double> y) {
    const double size = greater(fabs(y.real), fabs(y.imag));
    const Complex<double> conjugate{y.real / size, -y.imag / size};
    return x * conjugate / (squared_magnitude(conjugate) * size);
  }
};

struct alignas(8) BinnedMean {
  template <class Sum, class Counted>
  MG_INLINE auto apply(const Sum& sum, const Counted& counted) const {
    return sum.over(double(counted.value()));
  }
};

// Squares or products over their degrees of freedom, or `fallback` where there are none.
struct Variance {
  double ddof, fallback;

  template <class MomentsType>
  MG_INLINE double apply(const MomentsType& moments) const {
    return divide(moments.value(), moments.weight);
  }

  template <class SquaresType, class Total>
  MG_INLINE double apply(const SquaresType& squares, const Total& total) const {
    return divide(squares.value(), double(total.value()));
  }

  MG_INLINE double divide(double squares, double total) const {
    return squares / (total <= ddof ? fallback : total - ddof);
  }
};

// A reproducible variance or covariance. It takes the sums of x, y and x * y, for each part of a
// complex number.
struct BinnedVariance {
  Variance variance;

  template <class Total, class... Sums>
  MG_INLINE double apply(const Total& total, const Sums&... sums) const {
    return variance.divide(centred(total, sums...), double(total.value()));
  }

  template <class Total, class X, class Y, class XY, class... Imaginary>
  static MG_INLINE double centred(const Total& total, const X& x, const Y& y, const XY& xy,
                                  const Imaginary&... imaginary) {
    const double real = centred_products(total, x, y, xy);
    if constexpr (sizeof...(Imaginary) > 0) {
      return real + centred_products(total, imaginary...);
    } else {
      return real;
    }
  }
};

// Gives a formula the `CoMoments` of a pair, from its reproducible sums.
template <class Inner>
struct BinnedCoMoments {
  Inner inner;

  template <class Total, class X, class Y, class XX, class YY, class XY>
  MG_INLINE double apply(const Total& total, const X& x, const Y& y, const XX& xx, const YY& yy,
                         const XY& xy) const {
    const auto weight = binned_total<sizeof(x.limbs) / 8>(total);
    return inner.apply(CoMoments<false>{double(total.value()),
                                        {quotient_of_sums(x, weight), 0},
                                        {quotient_of_sums(y, weight), 0},
                                        {centred_products(total, x, x, xx)},
                                        {centred_products(total, y, y, yy)},
                                        {centred_products(total, x, y, xy)}});
  }
};

struct alignas(8) Correlation {
  template <class CoMomentsType>
  MG_INLINE double apply(const CoMomentsType& moments) const {
    return moments.correlation();
  }
};

// The slope, the intercept, the correlation or the slope's standard error, as `Part` is 0 to 3, of
// the least-squares line of y on x.
template <int Part>
struct alignas(8) Line {
  template <class CoMomentsType>
  MG_INLINE double apply(const CoMomentsType& moments) const {
    const double weight = moments.weight, xy = moments.value(), yy = moments.yy.value();
    const double covariance = xy / weight, x_variance = usable_variance(moments.xx.value(), weight);
    const double slope = covariance / x_variance;
    const auto x = moments.x_mean, y = moments.y_mean;
    if (Part == 0) return slope;
    if (Part == 1) return (y.pivot - slope * x.pivot) + (y.offset - slope * x.offset);
    if (Part == 2) return moments.correlation();
    // A constant y lies on its line exactly.
    const double y_variance = yy == 0 && xy == 0 ? 0 : usable_variance(yy, weight);
    const double unexplained = greater(y_variance - slope * covariance, 0.0);
    const double freedom = weight > 2 ? weight - 2 : not_a_number();
    return sqrt(unexplained) / sqrt(x_variance) / sqrt(freedom);
  }
};

// As in SciPy, here and in `Kurtosis`, a sample too small to correct keeps its biased value.
struct Skewness {
  i64 bias;

  template <class MomentsType>
  MG_INLINE double apply(const MomentsType& moments) const {
    const double n = moments.weight, biased = moments.skewness();
    return bias || n <= 2 ? biased : biased * (sqrt(n * (n - 1)) / (n - 2));
  }
};

struct Kurtosis {
  i64 bias, fisher;

  template <class MomentsType>
  MG_INLINE double apply(const MomentsType& moments) const {
    const double n = moments.weight, biased = moments.value() - 3;
    const double excess =
        bias || n <= 3 ? biased : ((n + 1) * biased + 6) / (n - 2) * ((n - 1) / (n - 3));
    return fisher ? excess : excess + 3;
  }
};

template <class Inner>
struct Root {
  Inner inner;

  template <class... States>
  MG_INLINE double apply(const States&... states) const {
    return sqrt(inner.apply(states...));
  }
};

// The root of a sum of squares. Where that leaves the range, it takes the squares of the values
// shrunk or grown by 2^600.
struct alignas(8) ScaledRoot {
  template <class Sum>
  MG_INLINE double apply(const Sum& plain, const Sum& shrunk, const Sum& grown) const {
    const double total = plain.value();
    if (total > 0x1.fffffffffffffp1023) return sqrt(shrunk.value()) * 0x1p600;
    return total < 0x1p-900 ? sqrt(grown.value()) * 0x1p-600 : sqrt(total);
  }
};

// A norm, from the powers of the magnitudes over the extreme one, and from that extreme.
struct PowerNorm {
  double order;

  template <class Sum, class Extreme>
  MG_INLINE double apply(const Sum& powers, const Extreme& extreme) const {
    const double root = pow(powers.value(), 1 / order), scale = extreme.value();
    if (powers.value() == 0) return root;
    return scale > 0 && scale <= 0x1.fffffffffffffp1023 ? scale * root : scale;
  }
};

struct alignas(8) Difference {
  template <class High, class Low>
  MG_INLINE auto apply(const High& high, const Low& low) const {
    using T = decltype(high.value());
    if constexpr (is_float<T> || is_complex<T>) {
      return widen(high.value()) - widen(low.value());
    } else {
      return u64(high.value()) - u64(low.value());
    }
  }
};

// Whether a value lies in [low, high].
struct Between {
  double low, high;

  template <class Accumulator>
  MG_INLINE bool apply(const Accumulator& state) const {
    const auto z = convert<Complex<double>>(state.value());
    return z.imag == 0 && low <= z.real && z.real <= high;
  }
};

}  // namespace mgreduce
