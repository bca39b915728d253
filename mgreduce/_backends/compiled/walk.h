// Walks the operands in tiles: a few rows of lanes. loops.py explains the walk, and writes `LoopNest`.
#pragma once

#include "input.h"

namespace mgreduce {

constexpr int most_axes = 64;

// Moves in step with the elements: each operand's address, the index, and the place in the output.
template <int Streams>
struct Position {
  i64 at[Streams];

  MG_INLINE i64 index() const { return at[Streams - 2]; }
  MG_INLINE i64 output() const { return at[Streams - 1]; }

  MG_INLINE Position moved(const Position& stride, i64 steps) const {
    Position next;
#pragma unroll
    for (int s = 0; s < Streams; ++s) next.at[s] = at[s] + stride.at[s] * steps;
    return next;
  }
};

template <int Streams>
struct Loop {
  i64 extent;
  Position<Streams> stride;
};

// Counts through nested loops, the first fastest.
template <int Streams>
struct Odometer {
  const Loop<Streams>* loops;
  i64 count;
  Position<Streams> position;
  i64 digits[most_axes];

  MG_INLINE Odometer(const Loop<Streams>* first, i64 how_many, const Position<Streams>& start)
      : loops(first), count(how_many), position(start) {
    for (int i = 0; i < count; ++i) digits[i] = 0;
  }

  // Gives false when it is back at the start.
  MG_INLINE bool advance() {
    for (int i = 0; i < count; ++i) {
      position = position.moved(loops[i].stride, 1);
      if (++digits[i] < loops[i].extent) return true;
      position = position.moved(loops[i].stride, -digits[i]);
      digits[i] = 0;
    }
    return false;
  }
};

template <int Streams>
struct LoopNest {
  i64 columns, last_columns, ways;
  i64 is_spread;    // whether a batch's rows are taken from far apart in the depth
  i64 whole_turns;  // unless 0, the first kept loop is one short after so many turns of the second
  i64 stays_shallow, may_repeat;
  i64 together;  // how many units may be read at once
  i64 stretch;   // how many steps of the depth to take before the other reduced loops turn
  Loop<Streams> depth;
  LaneTable operands[Streams - 2], indices, outputs;
  i64 kept_count, reduced_count;
  Loop<Streams> loops[2 * most_axes];  // the kept ones, then the reduced
};

// Rows of every operand, from which whole vectors of `Width` lanes may be read.
template <int Width, class... Inputs>
struct Tile {
  static constexpr int width = Width, operands = sizeof...(Inputs);

  Rows rows[operands];
  const i64* lane_indices;
  i64 index, index_per_row;
  int count, pitch, limit;  // as in its frame

  // A row that is missing reads the last one again.
  template <bool Whole>
  MG_INLINE int readable(int row) const {
    return Whole ? row : lesser(row, count - 1);
  }

  // The processor's own prefetching loses track of short loops: rows took up to 5 times as long.
  template <int Depth, bool Whole>
  MG_INLINE void prefetch(i64 lane) const {
    static_for<operands>([&](auto operand) {
      constexpr int k = decltype(operand)::value, size = Nth<k, Inputs...>::size;
#pragma unroll
      for (int row = 0; row < Depth; ++row) {
        const i64 start =
            rows[k].start + rows[k].ahead + readable<Whole>(row) * rows[k].stride + lane * size;
#pragma unroll
        for (int at = 0; at < Width * size; at += line_bytes) prefetch_line(start + at);
      }
    });
  }

  // A view from a lane of a later unit on. GCC would copy a whole `Tile` through memory, and stall.
  MG_INLINE Tile from(i64 unit, i64 lane) const {
    Tile view{{}, lane_indices + lane, index, index_per_row, count, pitch, limit - int(lane)};
    static_for<operands>([&](auto operand) {
      constexpr int k = decltype(operand)::value;
      const i64 skipped = unit * rows[k].per_unit + lane * Nth<k, Inputs...>::size;
      view.rows[k] = {rows[k].start + skipped, rows[k].stride, rows[k].ahead};
    });
    return view;
  }

  MG_INLINE void drop_row() {
#pragma unroll
    for (Rows& operand : rows) operand.start += operand.stride;
    index += index_per_row;
  }

  // A view whose rows are neighbouring lanes.
  MG_INLINE Tile along_lanes() const {
    Tile view = *this;
    static_for<operands>([&](auto operand) {
      constexpr int k = decltype(operand)::value;
      view.rows[k].stride = Nth<k, Inputs...>::size;
    });
    view.index_per_row = lane_indices[1] - lane_indices[0];
    return view;
  }

  // One lane's elements. All are loaded at once, since a load under a condition may not vectorise.
  template <int Depth, bool Whole>
  struct Elements {
    static constexpr int size = Depth;

    Tuple<Array<typename Inputs::Value, Depth>...> values;
    i64 first_index, index_per_row;
    int pitch, left;

    MG_INLINE Elements(const Tile& tile, i64 lane)
        : first_index(tile.index + tile.lane_indices[lane]),
          index_per_row(tile.index_per_row),
          pitch(tile.pitch),
          left(tile.limit - int(lane)) {
      static_for<operands>([&](auto operand) {
        constexpr int k = decltype(operand)::value;
#pragma unroll
        for (int i = 0; i < Depth; ++i) {
          get<k>(values)[i] = Nth<k, Inputs...>::read(tile.rows[k], tile.readable<Whole>(i), lane);
        }
      });
    }

    template <int K>
    MG_INLINE auto operand(int i) const {
      return get<K>(values)[i];
    }
    MG_INLINE bool present(int i) const { return Whole || i * pitch < left; }
    MG_INLINE i64 index(int i) const { return first_index + i * index_per_row; }
    MG_INLINE bool ascending() const { return true; }
  };
};

// One piece. Its tiles have `Deep` whole rows while there are so many, and then up to `Shallow`.
template <int Width, int Deep, int Shallow, class... Inputs>
struct PieceWalk {
  static constexpr int width = Width, deep = Deep, shallow = Shallow;
  static constexpr int operands = sizeof...(Inputs), streams = operands + 2;
  using Point = Position<streams>;
  using TileType = Tile<Width, Inputs...>;
  using Copies = Tuple<typename Inputs::template Copy<Deep>...>;

  const LoopNest<streams>* nest;
  Point origin;

  // Calls visit(tile, frame, is_whole) for some neighbouring units.
  template <class Visit>
  MG_INLINE void each_tile(const Point& start, int columns, int units, Copies& copies,
                           Visit&& visit) const {
    for (i64 done = 0; done < nest->depth.extent; done += nest->stretch) {
      Odometer<streams> outer(nest->loops + nest->kept_count, nest->reduced_count,
                              start.moved(nest->depth.stride, done));
      const i64 steps = lesser(nest->stretch, nest->depth.extent - done);
      do {
        descend(outer.position, steps, columns, units, copies, visit);
      } while (outer.advance());
    }
  }

  template <class Visit>
  MG_INLINE void descend(Point at, i64 steps, int columns, int units, Copies& copies,
                         Visit& visit) const {
    const i64 ways = nest->ways, least_deep = nest->stays_shallow ? steps + 1 : Deep * ways;
    const int lanes = ways * columns, way_bits = __builtin_ctz(ways);
    const Point per_step = nest->depth.stride, per_row = Point{}.moved(per_step, ways);
    const Point& per_unit = nest->loops[0].stride;
    const i64 all_rows = (steps + ways - 1) >> way_bits;
    const bool in_place = lies_ready(at, per_row, all_rows, lanes) &&
                          lies_ready(at.moved(per_unit, units - 1), per_row, all_rows, lanes);
    const int lane_step = in_place ? lanes : segment, unit_step = in_place ? units : 1;
    const bool may_step_back = nest->may_repeat && steps >= least_deep;
    while (steps > 0) {
      if (may_step_back && steps < least_deep) {  // one whole batch costs less than shallow ones
        at = at.moved(per_step, steps - least_deep);
        steps = least_deep;
      }
      const bool is_whole = steps >= least_deep;
      const int taken = is_whole ? Deep * ways : lesser(steps, Shallow * ways);
      const int rows = (taken + ways - 1) >> way_bits;
      // Spread batches are interleaved. An odd number keeps rows out of each other's cache sets.
      const i64 batches = is_whole && nest->is_spread ? (steps / least_deep - 1) | 1 : 1;
      const Point row_gap = Point{}.moved(per_row, batches);
      for (i64 batch = 0; batch < batches; ++batch) {
        for (int unit = 0; unit < units; unit += unit_step) {
          for (int first = 0; first < lanes; first += lane_step) {
            const int span = lesser(lanes - first, lane_step), limit = taken * columns - first;
            const Frame frame{rows, first, span, lanes, limit, unit, unit_step};
            TileType tile = tile_at(at.moved(per_row, batch).moved(per_unit, unit), row_gap, frame);
            if (!in_place) make_ready(tile, frame, copies);
            visit(tile, frame, is_whole);
          }
        }
      }
      steps -= taken * batches;
      at = at.moved(per_step, taken * batches);
    }
  }

  MG_INLINE TileType tile_at(const Point& at, const Point& per_row, const Frame& frame) const {
    TileType tile{.lane_indices = nest->indices.offsets + frame.first,
                  .index = at.index(),
                  .index_per_row = per_row.index(),
                  .count = frame.rows,
                  .pitch = frame.pitch,
                  .limit = frame.limit};
#pragma unroll
    for (int k = 0; k < operands; ++k) {
      const i64 per_unit = nest->loops[0].stride.at[k];
      tile.rows[k] = {at.at[k], per_row.at[k], nest->operands[k].ahead, per_unit};
    }
    return tile;
  }

  MG_INLINE bool lies_ready(const Point& at, const Point& per_row, i64 rows, int lanes) const {
    bool ready = true;
    static_for<operands>([&](auto operand) {
      constexpr int k = decltype(operand)::value;
      ready &= Nth<k, Inputs...>::lies_ready({at.at[k] - origin.at[k], per_row.at[k]},
                                             nest->operands[k], rows, round_up(lanes, Width));
    });
    return ready;
  }

  MG_INLINE void make_ready(TileType& tile, const Frame& frame, Copies& copies) const {
    static_for<operands>([&](auto operand) {
      constexpr int k = decltype(operand)::value;
      using InputType = Nth<k, Inputs...>;
      Rows& ready = tile.rows[k];
      const i64 start = ready.start + frame.first * InputType::size;
      if (InputType::lies_ready({start - origin.at[k], ready.stride}, nest->operands[k], frame.rows,
                          round_up(frame.lanes, Width))) {
        ready.start = start;
      } else {
        ready = get<k>(copies).of(ready, frame, nest->operands[k]);
      }
    });
  }
};

// Pieces that have the same units.
template <class PieceType>
struct Walk {
  using Unit = Odometer<PieceType::streams>;

  i64 count;
  PieceType pieces[];

  MG_INLINE const auto& nest() const { return *pieces[0].nest; }
  MG_INLINE Unit units() const { return {nest().loops, nest().kept_count, pieces[0].origin}; }

  MG_INLINE i64 columns_of(const Unit& unit) const {
    return unit.digits[0] + 1 < nest().loops[0].extent ? nest().columns : nest().last_columns;
  }

  // How many units the first kept loop has left, this one included.
  MG_INLINE i64 left_in_line(const Unit& unit) const {
    const bool is_short = nest().whole_turns && unit.digits[1] >= nest().whole_turns;
    return nest().loops[0].extent - is_short - unit.digits[0];
  }

  template <class Visit>
  MG_INLINE void each_tile(const Unit& unit, int units, typename PieceType::Copies& copies,
                           Visit&& visit) const {
    auto start = unit.position;
    for (const PieceType* piece = pieces;;) {
      piece->each_tile(start, columns_of(unit), units, copies, visit);
      if (++piece == pieces + count) return;
      start = piece->origin;
      for (int i = 0; i < unit.count; ++i) {
        start = start.moved(piece->nest->loops[i].stride, unit.digits[i]);
      }
    }
  }
};

}  // namespace mgreduce
