// A lane or a group may get millions of batches, and a plain sum of their weights then drifts by
// more than a float64 result allows. So what each addition loses is carried into the next.
#pragma once

#include "deviations.cuh"
#include "lanes.h"

namespace mgreduce {

// As `fold.add`. `carry` starts as zeros, and holds so little that it can be dropped at any time.
template <class ExpressionType, class... Terms, class State, class Elements>
MG_INLINE void add_carrying(const Fold<ExpressionType, Terms...>& fold, State& state, State& carry,
                            const Elements& elements) {
  auto nodes = fold.evaluate(elements);
  static_for<sizeof...(Terms)>([&](auto term) {
    constexpr int t = decltype(term)::value;
    using Batch = typename Nth<t, Terms...>::template Batch<decltype(nodes)>;
    const Batch batch{nodes};
    auto& accumulator = get<t>(state);
    if constexpr (Batch::weighted && requires { accumulator.weight; }) {
      const double before = accumulator.weight;
      accumulator.add(batch);
      const double rounded = accumulator.weight;
      double& lost = get<t>(carry).weight;
      lost += rounding_error(before, total_weight(batch), rounded);
      accumulator.weight = corrected(rounded, lost);
      lost -= accumulator.weight - rounded;
    } else {
      accumulator.add(batch);
    }
  });
}

}  // namespace mgreduce
