// The table of chunks that a launch reads. table.py writes these structs, word for word.
#pragma once

#include "generic.cuh"

namespace mgreduce {

// A stream is anything that moves in step with the elements: each operand's address, then
// the element's index within its slice, then its slice's offset in the output.
template <int Streams>
struct Cursor {
  static constexpr int index = Streams - 2, output = Streams - 1;

  i64 at[Streams];

  MG_INLINE Cursor moved(const Cursor& stride, i64 steps) const {
    Cursor next;
#pragma unroll
    for (int s = 0; s < Streams; ++s) next.at[s] = at[s] + stride.at[s] * steps;
    return next;
  }
};

template <int Streams>
struct Dimension {
  i64 extent;   // in elements
  i64 patches;  // how many patches cover it
  u64 reciprocal, shift;
  Cursor<Streams> stride;

  // Takes this axis's digit off a position that counts patches, innermost axis first.
  MG_INLINE i64 take_digit(i64& position) const {
    const i64 quotient = __umul64hi(u64(position) << 1, reciprocal) >> shift;
    const i64 digit = position - quotient * patches;
    position = quotient;
    return digit;
  }
};

template <int Streams, int KeptRank, int ReducedRank>
struct Chunk {
  Cursor<Streams> origin;
  i64 first_position;  // counts on from the earlier chunks of the same place
  i64 positions;       // patches along the reduced axes
  i64 kept_patches;
  Cursor<Streams> per_member;
  Dimension<Streams> kept[KeptRank];
  Dimension<Streams> reduced[ReducedRank];
};

// The chunks that feed one box of the output.
struct Place {
  i64 first_block;
  i64 first_chunk, end_chunk;
  i64 split_positions;  // how many positions each split takes
};

// The last of items[first, end) whose `key` is at most `target`.
template <class Item>
MG_INLINE i64 last_at_most(const Item* items, i64 first, i64 end, i64 Item::*key, i64 target) {
  while (end - first > 1) {
    const i64 middle = (first + end) / 2;
    (items[middle].*key <= target ? first : end) = middle;
  }
  return first;
}

// One array, passed in the kernel's arguments.
template <class ChunkType>
struct SingleChunk {
  ChunkType chunk;
  Place place;

  MG_INLINE const Place& place_of(i64) const { return place; }
  MG_INLINE const ChunkType& first_of(const Place&) const { return chunk; }
  MG_INLINE auto based(const decltype(ChunkType::origin)& position) const { return position; }

  // Splits take turns, so that the whole grid reads one stretch of memory at a time.
  template <class Visit>
  MG_INLINE void visit(const Place&, int lanes, Visit&& body) const {
    body(chunk, i64(blockIdx.y) * lanes, chunk.positions, lanes * int(gridDim.y));
  }

  template <class Visit>
  MG_INLINE void visit_range(const Place&, int lanes, Visit&& body) const {
    const i64 begin = blockIdx.y * place.split_positions;
    body(chunk, begin, lesser(begin + place.split_positions, chunk.positions), lanes);
  }
};

template <class ChunkType>
struct ChunkTable {
  decltype(ChunkType::origin) base;  // so that a table serves any arrays that lie alike
  const ChunkType* chunks;
  const Place* places;
  i64 place_count;

  MG_INLINE Place place_of(i64 block) const {
    return places[last_at_most(places, 0, place_count, &Place::first_block, block)];
  }

  MG_INLINE const ChunkType& first_of(const Place& place) const {
    return chunks[place.first_chunk];
  }

  MG_INLINE auto based(const decltype(base)& position) const { return position.moved(base, 1); }

  template <class Visit>
  MG_INLINE void visit(const Place& place, int lanes, Visit&& body) const {
    visit_range(place, lanes, body);
  }

  // Calls body(chunk, begin, end, step) for each chunk that holds some of this split's range.
  template <class Visit>
  MG_INLINE void visit_range(const Place& place, int lanes, Visit&& body) const {
    const i64 begin = blockIdx.y * place.split_positions, end = begin + place.split_positions;
    i64 row = last_at_most(chunks, place.first_chunk, place.end_chunk,
                           &ChunkType::first_position, begin);
    for (; row < place.end_chunk && chunks[row].first_position < end; ++row) {
      ChunkType chunk = chunks[row];
      chunk.origin = based(chunk.origin);
      body(chunk, greater(begin - chunk.first_position, i64(0)),
           lesser(end - chunk.first_position, chunk.positions), lanes);
    }
  }
};

// A table whose splits take turns, as those of one array do. A stencil's neighbours are then read
// at about the same time, and so come from the cache.
template <class ChunkType>
struct ChunksInTurn : ChunkTable<ChunkType> {
  template <class Visit>
  MG_INLINE void visit(const Place& place, int lanes, Visit&& body) const {
    const int step = lanes * gridDim.y;
    i64 begin = blockIdx.y * lanes;  // counts through all the chunks
    for (i64 row = place.first_chunk; row < place.end_chunk; ++row) {
      ChunkType chunk = this->chunks[row];
      chunk.origin = this->based(chunk.origin);
      begin += (greater(chunk.first_position - begin, i64(0)) + step - 1) / step * step;
      body(chunk, begin - chunk.first_position, chunk.positions, step);
    }
  }
};

}  // namespace mgreduce
