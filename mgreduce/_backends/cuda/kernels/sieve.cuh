// Quantiles of long slices in one read, by Floyd and Rivest's method. Two keys of a random sample
// bracket the rank. The read counts the keys below the bracket and holds the few inside it, among
// which the rank is then found. The counts show if the sample misled, and further reads make up for
// that, so the result is always exact. cuda/sieving.py writes these structs.
#pragma once

#include "narrow.cuh"
#include "ranks.cuh"
#include "walk.cuh"

namespace mgreduce {

// What a read counts for each bracket. Keys that equal an end aren't stored, so ties take no room.
struct Counter {
  enum { below, at_low, inside, at_high, values, nans, kinds };
};

// What is known of the key at a wanted rank: it has `rank` among the keys from `low` to `high`.
struct Range {
  u64 low, high;
  i64 rank;
  i64 is_held;  // whether all those keys were kept

  MG_INLINE bool is_open() const { return low < high; }
};

constexpr int round_bits = 11, round_bins = 1 << round_bits;

// What blocks that share a slice know of one quantile. It starts as zeros. `counts` and `found`
// have an entry for the sample, and one for the whole slice.
struct Record {
  u64 counts[2][Counter::kinds];
  Range found[2][2];
  u64 bins[2][round_bins];
  u32 ticket;
};

// Two keys that should have a quantile between them, and what a block finds out about them.
struct alignas(16) Bracket {
  u64 low, high;
  u32 counts[Counter::kinds];
  i64 record, first_place;  // among the record's collected keys
  Range found[2][2];        // as in a record, where a block has none

  MG_INLINE void start(u64 from, u64 to) {
    low = from, high = to;
    for (u32& count : counts) count = 0;
  }
};

// The arguments that all the kernels here share.
template <class QuantilesType>
struct Sieving {
  using Key = typename QuantilesType::Key;
  static constexpr Key top = QuantilesType::Order::all;

  QuantilesType quantiles;
  Record* records;  // for each slice and q. It is null if a block has whole slices
  Key* collected;   // `capacity` keys for each record
  i64 capacity;
  i64 slices, room;  // a block's slices, and the keys that it holds for each bracket
  double deviations;  // how far a bracket reaches, in standard deviations of a sample's rank

  // In shared memory, each bracket is followed by its keys.
  MG_INLINE Bracket& bracket(int number) const {
    const int words = (sizeof(Bracket) + int(room) * sizeof(Key)) / 8;
    return *reinterpret_cast<Bracket*>(shared_words() + number * words);
  }
  static MG_INLINE Key* keys_of(Bracket& bracket) { return reinterpret_cast<Key*>(&bracket + 1); }

  // Says what one read's counts show of the lower or upper (`side`) of two keys, for quantile
  // `number`. If `widths` is 0, they are the keys that the quantile lies between. Otherwise they are
  // the ends of a bracket that many times as wide as usual.
  template <class Count>
  MG_INLINE Range locate(int number, int side, int widths, u64 low, u64 high,
                         const Count* counts, i64 most_held) const {
    const i64 values = counts[Counter::values], inside = counts[Counter::inside];
    const Rank wanted = quantiles.rank(number, values);
    i64 rank = wanted.rank + (side && wanted.share > 0);
    if (widths) {
      // The second term covers the longer tail that a rank has near either end.
      const double q = quantiles.at(number).q, reach = widths * deviations;
      const i64 margin = reach * (sqrtf(q * (1 - q) * values) + reach / 3);
      rank += side ? margin : -margin;
    }
    if (rank < 0) return {0, 0};
    if (rank >= values) return {top, top};
    if (rank < i64(counts[Counter::below])) return {0, low - 1, rank};
    if ((rank -= counts[Counter::below]) < i64(counts[Counter::at_low])) return {low, low};
    if ((rank -= counts[Counter::at_low]) < inside) {
      return {low + 1, high - 1, rank, inside <= most_held};
    }
    if ((rank -= inside) < i64(counts[Counter::at_high])) return {high, high};
    return {high + 1, top, rank - i64(counts[Counter::at_high])};
  }

  template <class Count>
  MG_INLINE void deliver(int number, i64 output, const Range* found, const Count* counts) const {
    const i64 values = counts[Counter::values];
    if (output < 0) return;
    quantiles.deliver(number, output, found[0].low, found[1].low,
                      quantiles.rank(number, values).share, values, counts[Counter::nans]);
  }
};

// Takes a fold's place in a walk. It passes a `Taker` the keys, and two masks: of the valid keys
// that aren't NaN, and of those that are.
template <class FoldType, class TermType, class T, class Taker>
struct Keyed {
  using StateType = Taker;
  using Order = Ranking<T, true>;

  FoldType fold;

  template <class Elements>
  MG_INLINE void add(Taker& state, const Elements& elements) const {
    const auto nodes = fold.evaluate(elements);
    const typename TermType::template Batch<decltype(nodes)> batch{nodes};
    Array<typename Order::Rank, Elements::size> keys;
    u32 valid = 0, nans = 0;
#pragma unroll
    for (int i = Elements::size - 1; i >= 0; --i) {
      keys[i] = batch.value(i);
      valid |= u32(batch.valid(i)) << i;
      if constexpr (is_float<T>) mark_if_at_most(nans, Order::all, keys[i]);
    }
    state.take(keys, valid & ~nans, valid & nans);
  }
};

// Walks through a block's slices, or takes one element at random from every `stride` of its tiles.
template <class Team, class WalkType, template <class> class Table, bool Samples>
struct Reader {
  using Shape = typename WalkType::PatchType;
  using Taker = typename WalkType::StateType;
  static constexpr bool samples = Samples;

  Table<typename WalkType::ChunkType> table;
  i64 pitch_bits;
  typename WalkType::Folding keyed;
  double stride;

  // Returns -1 for a slice that is missing, or that another block delivers.
  MG_INLINE i64 output_of(int block, int slice) const {
    const auto& place = table.place_of(block);
    const auto& first = table.first_of(place);
    const i64 kept_patch = (block - place.first_block) * Team::teams() + slice % Team::teams();
    const auto outputs = WalkType::locate_outputs(first, kept_patch);
    const int step = slice / Team::teams();
    if (kept_patch >= first.kept_patches || step < outputs.repeated[0]) return -1;
    return outputs.start.moved(first.kept[0].stride, step).at[WalkType::Position::output];
  }

  // Every thread of the block must call this. It has a barrier before the read and one after.
  template <class Start>
  MG_INLINE void read(int block, Start&& state_for) const {
    const auto& place = table.place_of(block);
    const i64 kept_patch = (block - place.first_block) * Team::teams() + Team::team();
    Taker states[Shape::states];
#pragma unroll
    for (int s = 0; s < Shape::states; ++s) states[s] = state_for(s * Team::teams() + Team::team());
    __syncthreads();
    table.visit(place, Team::lanes(), [&](const auto& chunk, i64 begin, i64 end, int step) {
      if (kept_patch >= chunk.kept_patches) return;
      begin += Team::lane();
      if constexpr (Samples) {
        for (; begin * stride < end; begin += step) {
          const u64 random = scrambled(chunk.first_position + begin);
          const i64 at = (begin + u32(random >> 32) * 0x1p-32) * stride;
#pragma unroll
          for (Taker& state : states) state.chosen = 1u << random % Shape::values_per_state;
          WalkType::add_chunk(keyed, states, chunk, kept_patch, at, lesser(at + 1, end), 1, 0);
        }
      } else {
        WalkType::add_chunk(keyed, states, chunk, kept_patch, begin, end, step, int(pitch_bits));
      }
    });
#pragma unroll
    for (Taker& state : states) state.finish();
    __syncthreads();
  }

  // A fixed order would fall into step with periodic data.
  static MG_INLINE u64 scrambled(u64 number) {
#pragma unroll
    for (int round = 0; round < 3; ++round) {
      number = (number + 1) * 0x9e3779b97f4a7c15;
      number ^= number >> 32;
    }
    return number;
  }
};

// A thread's counts for the `Brackets` brackets of one slice.
template <class SievingType, int Brackets, bool Samples>
struct Sieve {
  using Key = typename SievingType::Key;
  static constexpr int brackets = Brackets;

  const SievingType* sieving;
  int slice;
  u32 chosen = ~0u, values = 0, nans = 0;
  u32 below[Brackets] = {}, at_low[Brackets] = {}, at_high[Brackets] = {};

  template <int Size>
  MG_INLINE void take(const Array<Key, Size>& keys, u32 members, u32 nan_bits) {
    if constexpr (Samples) members &= chosen;
    values += __popc(members), nans |= nan_bits;
#pragma unroll
    for (int b = 0; b < Brackets; ++b) {
      Bracket& bracket = sieving->bracket(slice * Brackets + b);
      const Key low = bracket.low, high = bracket.high;
      u32 from_low = 0, to_high = 0;
#pragma unroll
      for (int i = Size - 1; i >= 0; --i) {
        mark_if_at_most(from_low, low, keys[i]);
        mark_if_at_most(to_high, keys[i], high);
      }
      below[b] += __popc(members & ~from_low);
      // Few keys lie in the bracket, so this loop runs far fewer times than there are keys.
      for (u32 left = members & from_low & to_high; left;) {
        const int last = 63 - __clzll(left);
        const Key key = picked<Size>(keys.items, last);
        u32 taken = 1u << last;
        if (key == low || key == high) {
#pragma unroll
          for (int i = 0; i < Size; ++i) taken |= u32(keys[i] == key) << i;
          at_low[b] += key == low ? __popc(taken & left) : 0;
          at_high[b] += key == low ? 0 : __popc(taken & left);
        } else {
          hold(bracket, key);
        }
        left &= ~taken;
      }
    }
  }

  // An index that the compiler doesn't know would move the keys out of their registers.
  template <int Size>
  static MG_INLINE Key picked(const Key* keys, int index) {
    if constexpr (Size == 1) {
      return *keys;
    } else {
      constexpr int half = Size / 2;
      const Key early = picked<half>(keys, index), late = picked<half>(keys + half, index);
      return index & half ? late : early;
    }
  }

  MG_INLINE void hold(Bracket& bracket, Key key) const {
    const u32 place = atomic_add(bracket.counts + Counter::inside, 1u);
    if (place < u32(sieving->room)) {
      sieving->keys_of(bracket)[place] = key;
    } else if (sieving->records) {
      u64* inside = sieving->records[bracket.record].counts[!Samples] + Counter::inside;
      const i64 at = atomic_add(inside, u64(1)), capacity = sieving->capacity;
      if (at < capacity) store_cached(sieving->collected + bracket.record * capacity + at, key);
    }
  }

  MG_INLINE void finish() const {
#pragma unroll
    for (int b = 0; b < Brackets; ++b) {
      const u32 counts[] = {below[b], at_low[b], 0, at_high[b], values, nans != 0};
#pragma unroll
      for (int c = 0; c < Counter::kinds; ++c) {
        if (counts[c]) atomic_add(sieving->bracket(slice * Brackets + b).counts + c, counts[c]);
      }
    }
  }
};

// The kernel for many slices. A block takes a few whole ones and one q, and needs no other memory.
template <class SievingType, class Sampler, class FullReader>
struct SieveInBlock {
  using Key = typename SievingType::Key;
  using Ranks = Search<typename decltype(SievingType::quantiles)::Value, 32>;

  SievingType sieving;
  Sampler sampler;
  FullReader reader;

  MG_INLINE int number() const { return blockIdx.x % u32(sieving.quantiles.count); }
  MG_INLINE int block() const { return blockIdx.x / u32(sieving.quantiles.count); }

  MG_INLINE void run() const {
    // The first few threads each look after one slice's bracket.
    const bool has_slice = thread_in_block() < sieving.slices;
    Bracket& bracket = sieving.bracket(has_slice ? thread_in_block() : 0);
    Range *ends = bracket.found[0], *known = bracket.found[1];
    const Range any{0, sieving.top};
    if (has_slice) known[0] = known[1] = any;
    // If a bracket misses, the second read takes one twice as wide, without the keys already ruled
    // out. Each further read halves a range, until its keys fit.
    for (int reads = 1;; ++reads) {
      if (reads <= 2) {
        if (has_slice) ends[0] = ends[1] = any, bracket.start(any.low, any.high);
        narrow(sampler, reads);
      }
      if (has_slice) {
        const Range first = known[!known[0].is_open()], last = known[known[1].is_open()];
        const u64 middle = first.low + (first.high - first.low) / 2;
        const u64 high = reads > 2 ? middle : lesser(ends[1].high, last.high);
        bracket.start(reads > 2 ? first.low : lesser(greater(ends[0].low, first.low), high), high);
      }
      narrow(reader, 0);
      if (!true_for_any_in_block(known[0].is_open() || known[1].is_open())) break;
    }
    if (!has_slice) return;
    sieving.deliver(number(), reader.output_of(block(), thread_in_block()), known, bracket.counts);
  }

  // Reads once, and then a warp searches the keys that each bracket holds.
  template <class ReaderType>
  MG_INLINE void narrow(const ReaderType& source, int widths) const {
    constexpr int vector = 16 / sizeof(Key);
    const int lane = thread_in_block() % 32;
    source.read(block(), [&](int slice) { return typename ReaderType::Taker{&sieving, slice}; });
#pragma unroll 1
    for (int slice = thread_in_block() / 32; slice < sieving.slices; slice += most_threads / 32) {
      Bracket& bracket = sieving.bracket(slice);
      const int held = lesser(bracket.counts[Counter::inside], u32(sieving.room));
      const Ranks ranks{reinterpret_cast<uint4*>(&bracket + 1), (held + vector - 1) / vector};
      if (held + lane < ranks.length * vector) sieving.keys_of(bracket)[held + lane] = blank<Key>;
      await_warp();
      Pair<Key> pair;
#pragma unroll 1
      for (int side = 0, searched = -2; side < 2; ++side) {
        Range range = sieving.locate(number(), side, widths, bracket.low, bracket.high,
                                     bracket.counts, sieving.room);
        if (range.is_held) {
          if (range.rank > searched + 1) {
            pair = ranks.at(searched = range.rank, held, range.low, range.high);
          }
          range.low = range.high = range.rank == searched ? pair.low : pair.high;
        }
        if (Range& known = bracket.found[!widths][side]; lane == 0) {
          known = {greater(known.low, range.low), lesser(known.high, range.high)};
        }
      }
    }
    __syncthreads();
  }
};

// The kernel that reads a few slices, or their samples, with many blocks for each.
template <class SievingType, class ReaderType>
struct Collect {
  SievingType sieving;
  ReaderType reader;

  MG_INLINE void run() const {
    constexpr int each = ReaderType::Taker::brackets, is_whole = !ReaderType::samples;
    const int thread = thread_in_block(), brackets = sieving.slices * each;
    const i64 record =
        (blockIdx.x * sieving.slices + thread / each) * sieving.quantiles.count + thread % each;
    if (thread < brackets) {
      const Range* ends = sieving.records[record].found[0];
      Bracket& bracket = sieving.bracket(thread);
      bracket.start(is_whole ? ends[0].low : 0, is_whole ? ends[1].high : sieving.top);
      bracket.record = record;
    }
    reader.read(blockIdx.x, [&](int slice) { return typename ReaderType::Taker{&sieving, slice}; });
    if (thread < brackets) {
      Bracket& bracket = sieving.bracket(thread);
      bracket.counts[Counter::inside] = lesser(bracket.counts[Counter::inside], u32(sieving.room));
#pragma unroll
      for (int c = 0; c < Counter::kinds; ++c) {
        const u64 before =
            atomic_add(sieving.records[record].counts[is_whole] + c, u64(bracket.counts[c]));
        if (c == Counter::inside) bracket.first_place = before;
      }
    }
    __syncthreads();
    for (int b = 0; b < brackets; ++b) {
      Bracket& bracket = sieving.bracket(b);
      const i64 first = bracket.first_place;
      const i64 count = lesser(i64(bracket.counts[Counter::inside]), sieving.capacity - first);
      auto* target = sieving.collected + bracket.record * sieving.capacity + first;
      for (int i = thread; i < count; i += most_threads) {
        store_cached(target + i, sieving.keys_of(bracket)[i]);
      }
    }
  }
};

// Counts the keys of two ranges in shared memory, each in `round_bins` equal parts.
template <class Key>
struct Binner {
  Key low[2], span[2];
  int shift[2];
  bool is_wanted;

  static MG_INLINE u32* bins() { return reinterpret_cast<u32*>(shared_words()); }

  MG_INLINE void count(Key key) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Key offset = key - low[side];
      u32* parts = bins() + side * round_bins;
      if (offset <= span[side]) atomic_add(parts + (offset >> shift[side]), 1u);
    }
  }

  template <int Size>
  MG_INLINE void take(const Array<Key, Size>& keys, u32 members, u32) const {
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      if (is_wanted && members >> i & 1) count(keys[i]);
    }
  }

  MG_INLINE void finish() const {}
};

// The kernel that narrows a record's two ranges by `round_bits`. It reads the collected keys, or
// the slice itself if the sample misled. The last block to finish picks the parts.
template <class SievingType, class ReaderType>
struct Round {
  using Key = typename SievingType::Key;

  SievingType sieving;
  ReaderType reader;
  i64 is_whole, is_first, is_last;

  MG_INLINE void run() const {
    const int thread = thread_in_block(), number = blockIdx.x % u32(sieving.quantiles.count);
    const int slice = blockIdx.x / u32(sieving.quantiles.count), in_block = sieving.slices;
    const i64 source = blockIdx.x - (is_whole ? 0 : number);  // all q share one sample
    Record& record = sieving.records[blockIdx.x];
    const u64* counts = sieving.records[source].counts[is_whole];
    const u64 low = is_whole ? record.found[0][0].low : 0;
    const u64 high = is_whole ? record.found[0][1].high : sieving.top;

    Range ranges[2];
    Binner<Key> binner;
    bool is_open = false, is_held = true;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Range range = ranges[side] =
          is_first ? sieving.locate(number, side, !is_whole, low, high, counts, sieving.capacity)
                   : record.found[is_whole][side];
      binner.low[side] = range.low, binner.span[side] = range.high - range.low;
      binner.shift[side] = greater(64 - __clzll(range.high - range.low) - round_bits, 0);
      is_open |= range.is_open(), is_held &= range.is_held || !range.is_open();
    }
    for (int bin = thread; bin < 2 * round_bins; bin += most_threads) binner.bins()[bin] = 0;
    if (is_held) {
      __syncthreads();
      const Key* keys = sieving.collected + source * sieving.capacity;
      const i64 end = is_open ? counts[Counter::inside] : 0, step = gridDim.y * most_threads;
      for (i64 first = blockIdx.y * most_threads + thread; first < end; first += 16 * step) {
        Key some[16];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          some[i] = load_cached(keys + lesser(first + i * step, end - 1));
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (first + i * step < end) binner.count(some[i]);
        }
      }
      __syncthreads();
    } else {
      reader.read(slice / in_block, [&](int other) {
        binner.is_wanted = other == slice % in_block;
        return binner;
      });
    }
    for (int bin = thread; bin < 2 * round_bins; bin += most_threads) {
      if (const u64 count = binner.bins()[bin]) atomic_add(*record.bins + bin, count);
    }
    if (!arrives_last(&record.ticket, gridDim.y)) return;

    if (const int side = thread / 32; side < 2) {
      Range range = side ? ranges[1] : ranges[0];
      if (range.is_open()) {
        const int shift = side ? binner.shift[1] : binner.shift[0];
        u64 rank = range.rank;
        range.low += u64(digit_at(record.bins[side], round_bins, rank)) << shift;
        range.high = range.low + lesser(range.high - range.low, (u64(1) << shift) - 1);
        range.rank = rank;
      }
      if (thread % 32 == 0) record.found[is_whole][side] = range;
    }
    __syncthreads();
    for (int bin = thread; bin < 2 * round_bins; bin += most_threads) (*record.bins)[bin] = 0;
    if (is_whole && is_last && thread == 0) {
      const i64 output = reader.output_of(slice / in_block, slice % in_block);
      sieving.deliver(number, output, record.found[1], counts);
    }
  }
};

}  // namespace mgreduce
