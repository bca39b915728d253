// Evaluates a request's nodes for the elements of a patch. It knows no operation.
#pragma once

#include "numbers.cuh"

namespace mgreduce {

template <int Operand, class T>
struct Load {
  using Type = T;
  static constexpr int operand = Operand;

  template <class Inputs>
  static MG_INLINE T compute(const Inputs& inputs) {
    return inputs.elements.template operand<Operand>(inputs.i);
  }
};

template <class Node>
constexpr bool is_load = false;
template <int Operand, class T>
constexpr bool is_load<Load<Operand, T>> = true;

// A constant. It comes with the launch, so a new value compiles nothing.
template <int Offset, class T>
struct Number {
  using Type = T;

  template <class Inputs>
  static MG_INLINE T compute(const Inputs& inputs) {
    T value;
    memcpy(&value, inputs.numbers + Offset, sizeof(T));
    return value;
  }
};

template <class Operation, class T, int... From>
struct Step {
  using Type = T;

  template <class Inputs>
  static MG_INLINE T compute(const Inputs& inputs) {
    return Operation::template apply<T>(inputs.template node<From>()...);
  }
};

// With `Once`, every node is evaluated before any accumulator runs. Otherwise a node is evaluated
// wherever it is used, which suits casts and tests: narrow values stay packed until then.
template <bool Once, int Words, class... Nodes>
struct Expression {
  template <int N>
  using Type = typename Nth<N, Nodes...>::Type;
  using Values = Tuple<typename Nodes::Type...>;

  u64 numbers[Words];

  template <class Elements>
  struct Inputs {
    const Elements& elements;
    const u64* numbers;
    const Values& values;
    int i;

    template <int N>
    MG_INLINE Type<N> node() const {
      if constexpr (Once) {
        return get<N>(values);
      } else {
        return Nth<N, Nodes...>::compute(*this);
      }
    }
  };

  template <class Elements>
  struct Evaluated {
    static constexpr int size = Elements::size;
    template <int N>
    using Value = Type<N>;
    template <int N>
    using Node = Nth<N, Nodes...>;

    const Elements& elements;
    const u64* numbers;
    Values values[Once ? size : 1];

    MG_INLINE Evaluated(const Elements& given, const Expression& expression)
        : elements(given), numbers(expression.numbers) {
      if constexpr (Once) {
#pragma unroll
        for (int i = 0; i < size; ++i) {
          static_for<sizeof...(Nodes)>([&](auto node) {
            constexpr int n = decltype(node)::value;
            get<n>(values[i]) = Nth<n, Nodes...>::compute(inputs(i));
          });
        }
      }
    }

    MG_INLINE Inputs<Elements> inputs(int i) const {
      return {elements, numbers, values[Once ? i : 0], i};
    }

    template <int N>
    MG_INLINE Type<N> node(int i) const {
      return inputs(i).template node<N>();
    }
  };
};

}  // namespace mgreduce
