// The few generic tools that the kernels need: NVRTC has no standard library.
#pragma once

#define MG_INLINE __device__ __forceinline__

namespace mgreduce {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <bool First, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B>
using Either = typename Choice<First, A, B>::Type;

template <class To, class From>
MG_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
MG_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MG_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T, int Count>
struct Array {
  T items[Count];

  MG_INLINE T& operator[](int i) { return items[i]; }
  MG_INLINE const T& operator[](int i) const { return items[i]; }
};

// The tuples and loops below avoid recursive functions, whose inlining takes quadratic time.
template <int... Numbers>
struct Sequence {};
template <int Count, int... Numbers>
struct Counted : Counted<Count - 1, Count - 1, Numbers...> {};
template <int... Numbers>
struct Counted<0, Numbers...> {
  using Type = Sequence<Numbers...>;
};

template <int Position, class T>
struct Member {
  using Type = T;
  T item;
};
template <class Positions, class... Types>
struct Members;
template <int... Positions, class... Types>
struct Members<Sequence<Positions...>, Types...> : Member<Positions, Types>... {};

// Members lie in order, like a C struct's, so NumPy can describe the same bytes.
template <class... Types>
struct Tuple : Members<typename Counted<sizeof...(Types)>::Type, Types...> {};

template <int Position, class T>
MG_INLINE T& get(Member<Position, T>& member) {
  return member.item;
}
template <int Position, class T>
MG_INLINE const T& get(const Member<Position, T>& member) {
  return member.item;
}

template <int Position, class T>
Member<Position, T> member_at(const Member<Position, T>*);
template <int Position, class... Types>
using Nth = typename decltype(member_at<Position>(static_cast<Tuple<Types...>*>(nullptr)))::Type;

template <int Number>
struct Constant {
  static constexpr int value = Number;
};

template <class Body, int... Numbers>
MG_INLINE void for_each(Sequence<Numbers...>, Body& body) {
  (body(Constant<Numbers>{}), ...);
}

// A loop whose counter can be a template argument.
template <int Count, class Body>
MG_INLINE void static_for(Body&& body) {
  for_each(typename Counted<Count>::Type{}, body);
}

// Adds term(First) to term(First + Count - 1) as a tree: less rounding, and a shorter wait.
template <int Count, int First = 0, class Term>
MG_INLINE auto pairwise_sum(Term&& term) {
  if constexpr (Count == 1) {
    return term(First);
  } else {
    constexpr int half = Count / 2;
    return pairwise_sum<half, First>(term) + pairwise_sum<Count - half, First + half>(term);
  }
}

}  // namespace mgreduce
