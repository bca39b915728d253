// Adds batches to a fold whose only term is an argmax or an argmin. The accumulator's `add` saves
// work by returning early, which vector instructions can't do lane by lane. This returns early when
// no lane has a new extreme.
#pragma once

#include "lanes.h"  // first, since it defines CUDA's keywords
#include "extremum.cuh"

namespace mgreduce {

template <class FoldType, class TileType, int Depth, bool Whole>
struct LoneArgmax {};  // any other fold takes the usual way

template <class Nodes, class T, bool Largest, int... Fed, class TileType, int Depth, bool Whole>
  requires(!is_complex<T> && !same<T, Half>)
struct LoneArgmax<Fold<Nodes, Term<ArgExtremum<T, Largest>, Fed...>>, TileType, Depth, Whole> {
  using TermType = Term<ArgExtremum<T, Largest>, Fed...>;
  using Number = Either<same<T, bool>, u8, T>;
  using Order = Ranking<Number, Largest>;
  static constexpr int width = TileType::width;

  const Fold<Nodes, TermType>& fold;
  const TileType& tile;

  // If all the lanes feed one output, only their best element matters, and the first state takes it.
  MG_INLINE void add(auto states, bool is_one_output, bool is_settled) const {
    typename Order::Rank ranks[width], best = 0, wins = 0;
    each_batch([&](const auto& batch, i64 lane) { ranks[lane] = best_rank(batch); });
    const auto earliness = [&](i64 row, i64 lane) {
      return ~u64(tile.index + tile.lane_indices[lane] + row * tile.index_per_row);
    };
    const auto beats = [&](i64 lane, u64 rank, u64 early) {
      const auto held = get<0>(states.at(lane));
      return (held.rank < rank) | ((held.rank == rank) & (held.earliness < early));
    };
    if (is_one_output) {
      side_by_side<width>(0, [&](i64 lane) { best = greater(best, ranks[lane]); });
      if (!beats(0, best, earliness(0, 0))) return;
      const Number leader = Order::value(best);
      const u32 place = is_nan(leader) ? first_place([](Number x) { return is_nan(x); })
                                       : first_place([&](Number x) { return x == leader; });
      const u64 early = earliness(place / width, place % width);
      return states.set_if(place < Depth * width && beats(0, best, early), 0, {{{best, early}}});
    }
    if (is_settled) {
      side_by_side<width>(0, [&](i64 lane) { wins |= beats(lane, ranks[lane], earliness(0, lane)); });
      if (!wins) return;
    }
    each_batch([&](const auto& batch, i64 lane) {
      const Number leader = Order::value(ranks[lane]);
      const u32 row = first_row(batch, [&](Number x) { return (x == leader) | is_nan(x); });
      const u64 found = u64(row / Depth) - 1;  // a mask, since GCC would branch on a comparison
      const u64 rank = ranks[lane] & found, early = earliness(row, lane) & found;
      states.set_if(beats(lane, rank, early), lane, {{{rank, early}}});
    });
  }

  // With no valid element, this is the rank of the worst number.
  static MG_INLINE auto best_rank(const auto& batch) {
    const Number worst = is_float<T> ? T(Largest ? -infinity() : infinity()) : Order::value(0);
    const auto value = [&](int i) -> Number {  // GCC can't vectorise a choice between two bools
      if constexpr (same<T, bool> && Largest) return batch.valid(i) & batch.value(i);
      return batch.valid(i) ? Number(batch.value(i)) : worst;
    };
    Number best = worst;
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < Depth; i += 2) {
      const Number a = value(i), b = value(i + 1);
      best = Largest ? greater(best, greater(a, b)) : lesser(best, lesser(a, b));
      if constexpr (is_float<T>) has_nan |= __builtin_isunordered(a, b);
    }
    return has_nan ? Order::all : Order::rank_of_number(without_negative_zero(best));
  }

  // Gives `Depth` if no valid element matches.
  static MG_INLINE u32 first_row(const auto& batch, auto&& matches) {
    typename Order::Bits row = Depth;
#pragma unroll
    for (int i = Depth - 1; i >= 0; --i) row = batch.valid(i) & matches(batch.value(i)) ? i : row;
    return row;
  }

  // The first match among all the lanes, as row * width + lane. GCC vectorises a minimum only in a
  // loop of its own.
  MG_INLINE u32 first_place(auto&& matches) const {
    u32 rows[width], place = ~0u;
    each_batch([&](const auto& batch, i64 lane) { rows[lane] = first_row(batch, matches); });
    side_by_side<width>(0, [&](i64 lane) { place = lesser(place, rows[lane] * width + u32(lane)); });
    return place;
  }

  MG_INLINE void each_batch(auto&& body) const {
    side_by_side<width>(0, [&](i64 lane) {
      const typename TileType::template Elements<Depth, Whole> elements(tile, lane);
      auto nodes = fold.evaluate(elements);
      [[clang::always_inline]] body(typename TermType::template Batch<decltype(nodes)>{nodes}, lane);
    });
  }
};

}  // namespace mgreduce
