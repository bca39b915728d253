// Makes a map of reduce.cuh's kernel: every element is an output, and nothing is ever merged.
#pragma once

#include "expression.cuh"

namespace mgreduce {

// Takes a fold's place in the walk. It keeps the nodes `Roots` of one element for the sink.
template <class ExpressionType, int... Roots>
struct Map {
  using StateType = Tuple<typename ExpressionType::template Type<Roots>...>;
  using Settled = StateType;
  static constexpr bool adds_once = true;

  ExpressionType expression;

  template <class Elements>
  MG_INLINE void add(StateType& values, const Elements& element) const {
    const typename ExpressionType::template Evaluated<Elements> nodes(element, expression);
    static_for<sizeof...(Roots)>([&](auto root) {
      constexpr int r = decltype(root)::value;
      get<r>(values) = nodes.template node<Nth<r, Constant<Roots>...>::value>(0);
    });
  }
};

// One result: the value of root `R`, bit for bit.
template <class ResultType, int R>
struct alignas(8) Written {
  using Result = ResultType;

  template <class Values>
  MG_INLINE Result finalize(const Values& values) const {
    return get<R>(values);
  }
};

}  // namespace mgreduce
