// An FP32 product of a few rows with one panel, its sums held in registers. BRGEMM wants its input
// copied and gives a whole block at once. Here a tile's stores drain while the next one multiplies.
#pragma once

#include "panels.h"

namespace halfproof {

// The sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
constexpr int64_t kTileHeight = 6, kTileVectors = kLanes == 16 ? 4 : 2;
// Every tile takes this much of a panel before any takes more, so that it stays in L2.
constexpr int64_t kTileDepth = 768;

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

// `rows` of x, which are `size` long, times the first `width` columns of one panel.
struct Product {
  int64_t rows, size, width;
  const float* x;
  const float* panel;
  float* sums;
  int64_t sums_stride = kPanel;
};

// Reads the next weights into L2 a little at a time. With few rows, they come from memory.
struct ReadAhead {
  const char* at;
  int64_t step;  // bytes, for each vector of weights that is multiplied
};

// The tile that starts at row `top`, for `length` terms from `first`. It adds to earlier terms.
template <int64_t kRows = kTileHeight>
void multiply_tile(const Product& product, int64_t top, int64_t rows, int64_t first, int64_t length,
                   ReadAhead& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_tile<kRows - 1>(product, top, rows, first, length, ahead);
  }
  // A low tile is wider, so that it has enough sums to hide the latency of each.
  constexpr int64_t kWider = kRows == 1 ? 4 : kRows == 2 ? 2 : 1;
  constexpr int64_t kVectors = std::min(kTileVectors * kWider, kPanel / kLanes);
  const int64_t size = product.size, stride = product.sums_stride, step = ahead.step * kVectors;
  const float* x = product.x + top * size + first;
  const char* next = ahead.at;
  for (int64_t left = 0; left < product.width; left += kVectors * kLanes) {
    const float* weights = product.panel + first * kPanel + left;
    float* sums = product.sums + top * stride + left;
    Floats tile[kRows * kVectors];
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      tile[i] = first ? load(sums + i / kVectors * stride + i % kVectors * kLanes) : Floats{};
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < length; ++k, next += step) {
      __builtin_prefetch(next, 0, 2);
#pragma GCC unroll 24
      for (int64_t i = 0; i < kRows * kVectors; ++i) {
        tile[i] += x[i / kVectors * size + k] * load(weights + k * kPanel + i % kVectors * kLanes);
      }
    }
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      store(sums + i / kVectors * stride + i % kVectors * kLanes, tile[i]);
    }
  }
  ahead.at = next;
}

// `begin` and `finish` are given each tile's rows, before and after its last terms.
template <typename Begin, typename Finish>
void multiply_in_tiles(const Product& product, Begin begin, Finish finish) {
  const int64_t rows = product.rows, size = product.size;
  const int64_t tiles = round_up(rows, kTileHeight) / kTileHeight;
  const int64_t blocks = round_up(size, kTileDepth) / kTileDepth;
  const int64_t depth = round_up(size, blocks) / blocks;
  for (int64_t first = 0; first < size; first += depth) {
    const int64_t length = std::min(depth, size - first);
    const bool is_last = first + length == size;
    ReadAhead ahead{reinterpret_cast<const char*>(product.panel + (first + length) * kPanel),
                    round_up(sizeof(Floats), tiles) / tiles};
    for (int64_t tile = 0, top = 0; tile < tiles; ++tile) {
      const int64_t bottom = top + rows / tiles + (tile < rows % tiles);
      if (is_last) begin(top, bottom);
      multiply_tile(product, top, bottom - top, first, length, ahead);
      if (is_last) finish(top, bottom);
      top = bottom;
    }
  }
}

// As `multiply`, by the faster of the two on this CPU.
template <typename T>
void multiply_quickly(int64_t rows, int64_t depth, int64_t columns, const T* a, const T* panels,
                      float* c) {
  if constexpr (std::is_same_v<T, float> && kLanes == 8) {
    if (tiles_win()) {
      const auto nothing = [](int64_t, int64_t) {};
      for (int64_t column = 0; column < columns; column += kPanel) {
        const Product product{rows, depth, kPanel, a, panels + column * depth, c + column, columns};
        multiply_in_tiles(product, nothing, nothing);
      }
      return;
    }
  }
  multiply(rows, depth, columns, a, panels, c);
}

}  // namespace halfproof
