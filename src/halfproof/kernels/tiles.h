// An FP32 product of a few rows with one panel, its sums held in registers. BRGEMM wants its input
// copied and gives a whole block at once. Here a tile's stores drain while the next one multiplies.
#pragma once

#include "panels.h"

namespace halfproof {

constexpr int64_t kTileHeight = 6;  // 24 of AVX-512's 32 registers

// Tiles are sized for AVX-512, and are only known to beat BRGEMM on Intel's.
inline bool tiles_win() {
#if defined(__AVX512F__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

template <int64_t kRows = kTileHeight>
void multiply_tile(int64_t rows, int64_t size, const float* x, const float* panel, float* sums) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_tile<kRows - 1>(rows, size, x, panel, sums);
  }
  constexpr int64_t kAcross = kPanel / kLanes;
  Floats tile[kRows * kAcross] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < size; ++k) {
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kAcross; ++i) {
      tile[i] += x[i / kAcross * size + k] * load(panel + k * kPanel + i % kAcross * kLanes);
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kAcross; ++i) store(sums + i * kLanes, tile[i]);
}

}  // namespace halfproof
