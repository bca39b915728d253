// All of decoding but the decompression: shuffles, TIFF's differences, checksums, and placing chunks
// in a dense box. A launch does one operation for each row of a table. frames.py writes the rows.
#pragma once

#include "teams.cuh"

namespace mgreduce {

struct Decode {
  enum : i64 { unshuffle, unshuffle_bits, add_up, place, adler32, fletcher32, crc32, crc32c, xxh64 };

  i64 operation;
  const i64* table;  // column after column, as nvCOMP wants its own
  i64 rows, columns;
  u32* failures;  // a flag for each row. They start at 0

  static constexpr u32 warp = 32;
  static constexpr u32 tile = 1024;  // the elements that a warp unshuffles at a time

  // A row starts with the address and size of its input, and the address of its output or checksum.
  // Blocks along y share a row's work, except for checksums.
  MG_INLINE i64 field(int column) const { return load_cached(table + column * rows + blockIdx.x); }
  static MG_INLINE u32 thread() { return blockIdx.y * blockDim.x + threadIdx.x; }
  static MG_INLINE u32 threads() { return gridDim.y * blockDim.x; }

  MG_INLINE void run() const {
    const i64 from = field(0), size = field(1), to = field(2);
    if (operation == unshuffle || operation == unshuffle_bits) return unshuffle_blocks(from, size, to);
    if (operation == add_up) return add_up_rows(from, size, to);
    if (operation == place) return gather(from, size, to);
    // A checksum's further field is the size with padding, which its stream may or may not have.
    for (i64 covered = size; !agrees(from, covered, word_at(to)); covered = field(3))
      if (covered == field(3)) return store_cached(failures + blockIdx.x, 1u);
  }

  MG_INLINE bool agrees(i64 from, u32 size, u32 stored) const {
    if (operation == xxh64) return u32(hashed(from, size)) == stored;
    return operation >= crc32 ? crc_of(from, size) == stored : sums_agree(from, size, stored);
  }

  template <class T>
  static MG_INLINE T read(i64 address) {
    return load_cached(global_address<const T>(address));
  }

  template <class T>
  static MG_INLINE void write(i64 address, T value) {
    store_cached(global_address<T>(address), value);
  }

  // Four bytes at any address, in little-endian order.
  static MG_INLINE u32 word_at(i64 address) {
    return word_from(read<u32>(address & ~3), read<u32>((address + 3) & ~3), address & 3);
  }

  static MG_INLINE u64 reversed(u64 value, int bytes) {
    u64 result = 0;
    for (int i = 0; i < bytes; ++i) result = result << 8 | (value >> 8 * i & 255);
    return result;
  }

  // Further fields: an element's bytes, a block's bytes, and whether the last plane comes first.
  MG_INLINE void unshuffle_blocks(i64 first_from, u32 size, i64 first_to) const {
    const u32 width = field(3), block = field(4), lane = threadIdx.x % warp;
    const bool is_reversed = field(5), of_bits = operation == unshuffle_bits;
    const u32 count = block / width & (of_bits ? ~7 : ~0), tiles = greater((count + tile - 1) / tile, 1u);
    for (u32 t = thread() / warp; t < size / block * tiles; t += threads() / warp) {
      const i64 from = first_from + t / tiles * block, to = first_to + t / tiles * block;
      u32 begin = t % tiles * tile;
      const u32 end = lesser(begin + tile, count);
      // Bytes that make up no whole element, or no eight for bits, were never shuffled.
      for (u32 i = count * width + lane; begin == 0 && i < block; i += warp)
        write(to + i, read<u8>(from + i));
      if (of_bits) {
        transpose_bits(from, to, width, count, begin, end);
        continue;
      }
      const i64 plane = is_reversed ? -i64(count) : count;
      const i64 planes = is_reversed ? from + (width - 1) * count : from;
      static_for<4>([&](auto power) {
        if (width == 1 << power.value && to % 4 == 0)
          begin = interleave<1 << power.value>(planes, plane, to, begin, end);
      });
      for (u32 i = begin * width + lane; i < end * width; i += warp)
        write(to + i, read<u8>(planes + i % width * plane + i / width));
    }
  }

  // Unshuffles four elements at a time, in whole words. Returns the first element that is left.
  template <int Width>
  static MG_INLINE u32 interleave(i64 from, i64 plane, i64 to, u32 begin, u32 end) {
#pragma unroll 4
    for (u32 i = begin + 4 * (threadIdx.x % warp); i + 4 <= end; i += 4 * warp) {
      u32 words[Width] = {};
#pragma unroll
      for (int byte = 0; byte < Width; ++byte) {
        const u32 four = word_at(from + byte * plane + i);
#pragma unroll
        for (int k = 0, at = byte; k < 4; ++k, at += Width)
          words[at / 4] |= (four >> 8 * k & 255) << at % 4 * 8;
      }
#pragma unroll
      for (int k = 0; k < Width; ++k) write(to + i * Width + 4 * k, words[k]);
    }
    return end & ~3;
  }

  // Each bit of an element has a plane. A thread turns one byte of eight planes into one byte of
  // eight elements.
  static MG_INLINE void transpose_bits(i64 from, i64 to, u32 width, u32 count, u32 begin, u32 end) {
    for (u32 i = begin / 8 * width + threadIdx.x % warp; i < end / 8 * width; i += warp) {
      const u32 eight = i / width, byte = i % width;
      u64 bits = 0;
#pragma unroll
      for (int k = 0; k < 8; ++k)
        bits |= u64(read<u8>(from + (8 * byte + k) * (count / 8) + eight)) << 8 * k;
      const auto swap = [&](int distance, u64 mask) {
        const u64 differing = (bits ^ bits >> distance) & mask;
        bits ^= differing ^ differing << distance;
      };
      swap(7, 0x00aa00aa00aa00aa), swap(14, 0x0000cccc0000cccc), swap(28, 0x00000000f0f0f0f0);
#pragma unroll
      for (int k = 0; k < 8; ++k) write(to + (8 * eight + k) * width + byte, u8(bits >> 8 * k));
    }
  }

  // Calls `body` with a zero of the unsigned type that has so many bytes.
  template <class Body>
  static MG_INLINE void with_word(int bytes, Body body) {
    bytes == 1 ? body(u8()) : bytes == 2 ? body(u16()) : bytes == 4 ? body(u32()) : body(u64());
  }

  // Further fields: an element's bytes, the elements in a line and in a pixel, and whether they are
  // big-endian. A warp takes one sample of each of a line's pixels.
  MG_INLINE void add_up_rows(i64 from, u32 size, i64 to) const {
    const u32 width = field(3), run = field(4), lag = field(5), lane = threadIdx.x % warp;
    const bool is_swapped = field(6);
    with_word(width, [&](auto zero) {
      using Word = decltype(zero);
      for (u32 t = thread() / warp; t < size / width / run * lag; t += threads() / warp) {
        u64 carry = 0;
        for (u32 pixel = lane; pixel - lane < run / lag; pixel += warp) {
          const u32 at = (t / lag * run + t % lag + pixel * lag) * width;
          u64 sum = pixel < run / lag ? read<Word>(from + at) : 0;
          u64 total = sum = is_swapped ? reversed(sum, sizeof(Word)) : sum;
          for (int distance = 1; distance < warp; distance *= 2) {
            const u64 theirs = exchanged(total, distance);
            sum += lane & distance ? theirs : 0, total += theirs;
          }
          sum += carry, carry += total;
          if (pixel < run / lag) write(to + at, Word(is_swapped ? reversed(sum, sizeof(Word)) : sum));
        }
      }
    });
  }

  // Further fields: a word's bytes, whether to swap them, whether some value is a failure and which,
  // and from the innermost axis outwards, its length and its strides in the input and the output.
  MG_INLINE void gather(i64 from, i64 size, i64 to) const {
    const bool is_swapped = field(4), has_suspect = field(5);
    const u64 suspect = field(6);
    with_word(field(3), [&](auto zero) {
      using Word = decltype(zero);
      for (u64 i = thread(); i < size / sizeof(Word); i += threads()) {
        i64 source = from, target = to;
        u64 rest = i;
        for (int axis = 7; axis < columns; axis += 3) {
          const u64 length = field(axis), outer = rest < length ? 0 : rest / length;
          const i64 index = rest - outer * length;
          source += index * field(axis + 1), target += index * field(axis + 2), rest = outer;
        }
        Word word = read<Word>(source);
        word = is_swapped ? reversed(word, sizeof(Word)) : word;
        if (has_suspect && word == Word(suspect)) store_cached(failures + blockIdx.x, 1u);
        write(target, word);
      }
    });
  }

  // Combines all threads' values, and gives each thread the result. It uses the first words of
  // shared memory.
  template <class Combine>
  static MG_INLINE u64 across_block(u64 value, Combine combine) {
    for (int distance = 1; distance < warp; distance *= 2)
      value = combine(value, exchanged(value, distance));
    __syncthreads();
    if (threadIdx.x % warp == 0) shared_words()[threadIdx.x / warp] = value;
    __syncthreads();
    value = 0;
    for (u32 w = 0; w < blockDim.x / warp; ++w) value = combine(value, shared_words()[w]);
    return value;
  }

  // Adler-32 adds up bytes, and Fletcher-32 big-endian pairs of them. Each also adds up its running
  // sums, in which an item counts once for itself and once for each item after it.
  MG_INLINE bool sums_agree(i64 from, u32 size, u32 stored) const {
    const bool is_adler = operation == adler32;
    const u32 modulus = is_adler ? 65521 : 65535, items = is_adler ? size : (size + 1) / 2;
    u64 sum = 0, weighted = 0;
#pragma unroll 8
    for (u32 at = 4 * threadIdx.x; at < size; at += 4 * blockDim.x) {
      const u32 word = word_at(from + at) & lowest_bits(8 * lesser(size - at, 4u));
      const u32 a = word & 255, b = word >> 8 & 255, c = word >> 16 & 255, d = word >> 24;
      const u32 here = is_adler ? a + b + c + d : (a + c << 8) + b + d;
      const u32 late = is_adler ? b + 2 * c + 3 * d : (c << 8) + d;
      const u32 weight = is_adler ? (items - at) % 65521 : (items - at / 2) % 65535;
      sum += here, weighted += u64(weight + modulus) * here - late;
    }
    const auto plus = [](u64 x, u64 y) { return x + y; };
    const u32 low = (across_block(sum, plus) + is_adler) % modulus;
    const u32 high = (across_block(weighted % modulus, plus) + is_adler * size) % modulus;
    if (is_adler) return (high << 16 | low) == reversed(stored, 4);
    // HDF5 writes 65535 for most zeros. It also accepts the swapped bytes that version 1.6.2 wrote.
    const auto is = [&](u32 first, u32 second) { return first % modulus == low && second % modulus == high; };
    return is(stored & 65535, stored >> 16) || is(reversed(stored, 2), reversed(stored >> 16, 2));
  }

  // A CRC is the remainder of a polynomial. The highest bit of a word is the coefficient of x⁰.
  MG_INLINE u32 times(u32 a, u32 b) const {
    const u32 polynomial = operation == crc32 ? 0xedb88320 : 0x82f63b78;
    u32 product = 0;
    for (; a; a <<= 1, b = b >> 1 ^ (b & 1 ? polynomial : 0)) product ^= a >> 31 ? b : 0;
    return product;
  }

  // The remainder once so many zero bytes have followed.
  MG_INLINE u32 advanced(u32 remainder, u32 bytes) const {
    for (u32 power = 1u << 23; bytes; bytes /= 2, power = times(power, power))
      if (bytes % 2) remainder = times(remainder, power);
    return remainder;
  }

  // Each thread takes the CRC of its words as if all others were zero, and the remainders add up.
  MG_INLINE u32 crc_of(i64 from, u32 size) const {
    const u32 step = 4 * blockDim.x, factor = advanced(1u << 31, step);
    u32* products = reinterpret_cast<u32*>(shared_words());  // of `factor` and each byte of a word
    __syncthreads();
    for (u32 i = threadIdx.x; i < 1024; i += blockDim.x) products[i] = times(i % 256 << i / 256 * 8, factor);
    __syncthreads();
    u32 remainder = 0, rest = 0;
#pragma unroll 8
    for (u32 at = 4 * threadIdx.x; at < size; at += step) {
      u32 next = word_at(from + at) & lowest_bits(8 * lesser(size - at, 4u));
#pragma unroll
      for (int k = 0; k < 4; ++k) next ^= products[256 * k + (remainder >> 8 * k & 255)];
      remainder = next, rest = size - at;
    }
    const u64 all = across_block(advanced(remainder, rest), [](u64 x, u64 y) { return x ^ y; });
    return ~(all ^ advanced(~0u, size));
  }

  // XXH64 has four chains of steps, each of which must run in order. A lane follows one chain.
  static MG_INLINE u64 hashed(i64 from, u32 size) {
    constexpr u64 p1 = 0x9e3779b185ebca87, p2 = 0xc2b2ae3d27d4eb4f, p3 = 0x165667b19e3779f9;
    constexpr u64 p4 = 0x85ebca77c2b2ae63, p5 = 0x27d4eb2f165667c5;
    const auto turned = [](u64 x, int bits) { return x << bits | x >> (64 - bits); };
    const auto mixed = [&](u64 state, u64 input) { return turned(state + input * p2, 31) * p1; };
    const auto pair_at = [&](u32 at) { return u64(word_at(from + at + 4)) << 32 | word_at(from + at); };
    const u32 chain = threadIdx.x % 4;
    u64 state = chain == 0 ? p1 + p2 : chain == 1 ? p2 : chain == 2 ? 0 : -p1;
    u32 at = 0;
#pragma unroll 16
    for (; at < (size & ~31); at += 32) state = mixed(state, pair_at(at + 8 * chain));
    u64 states[4], hash = p5;
    for (int distance = 0; distance < 4; ++distance) states[chain ^ distance] = exchanged(state, distance);
    if (size >= 32) {
      hash = turned(states[0], 1) + turned(states[1], 7) + turned(states[2], 12) + turned(states[3], 18);
      for (u64 each : states) hash = (hash ^ mixed(0, each)) * p1 + p4;
    }
    hash += size;
    for (; at + 8 <= size; at += 8) hash = turned(hash ^ mixed(0, pair_at(at)), 27) * p1 + p4;
    for (; at + 4 <= size; at += 4) hash = turned(hash ^ word_at(from + at) * p1, 23) * p2 + p3;
    for (; at < size; ++at) hash = turned(hash ^ read<u8>(from + at) * p5, 11) * p1;
    hash = (hash ^ hash >> 33) * p2;
    hash = (hash ^ hash >> 29) * p3;
    return hash ^ hash >> 32;
  }
};

}  // namespace mgreduce
