// Reads a buffer once and does as little else as it can: the speed that no reduction can beat.

constexpr int kLoadsInFlight = 4;

__device__ inline unsigned fold(uint4 words) { return words.x ^ words.y ^ words.z ^ words.w; }

extern "C" __global__ void read_only(const uint4* __restrict__ vectors, long long count,
                                     unsigned* sink) {
  const long long stride = static_cast<long long>(gridDim.x) * blockDim.x;
  long long index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  unsigned folded = 0;

  for (; index + (kLoadsInFlight - 1) * stride < count; index += kLoadsInFlight * stride) {
    uint4 tile[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      tile[load] = __ldcs(vectors + index + load * stride);
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) folded ^= fold(tile[load]);
  }
  for (; index < count; index += stride) folded ^= fold(__ldcs(vectors + index));

  // Almost never true, but the compiler can't know that, so it keeps every load.
  if (folded == 0x9e3779b9u) *sink = folded;
}
