// An FP32 product of a few rows with one panel, its sums held in registers. BRGEMM wants its input
// copied and gives a whole block at once. Here a tile's stores drain while the next one multiplies.
#pragma once

#include "panels.h"

namespace halfproof {

// The sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
constexpr int64_t kTileHeight = 6, kTileVectors = kLanes == 16 ? 4 : 2;

// Only where they are known to beat BRGEMM.
inline bool tiles_win() {
#if defined(__AVX512F__)
  return __builtin_cpu_is("intel");
#elif defined(__AVX2__)
  return __builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

template <int64_t kRows = kTileHeight>
void multiply_tile(int64_t rows, int64_t size, const float* x, const float* panel, float* sums) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_tile<kRows - 1>(rows, size, x, panel, sums);
  }
  for (int64_t left = 0; left < kPanel; left += kTileVectors * kLanes) {
    const auto column = [left](int64_t i) { return left + i % kTileVectors * kLanes; };
    Floats tile[kRows * kTileVectors] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < size; ++k) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < kRows * kTileVectors; ++i) {
        tile[i] += x[i / kTileVectors * size + k] * load(panel + k * kPanel + column(i));
      }
    }
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kTileVectors; ++i) {
      store(sums + i / kTileVectors * kPanel + column(i), tile[i]);
    }
  }
}

}  // namespace halfproof
