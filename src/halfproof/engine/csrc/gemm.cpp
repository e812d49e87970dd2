// A product of any size, blocked in all three dimensions so that its operands stay in the cache.
// Unlike oneDNN's operator, it reads an input stored by columns, and writes into a given result.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <array>
#include <utility>

#include "panels.h"

namespace halfproof {
namespace {

constexpr int64_t kTileRows = 384, kTileColumns = 1024, kSliceBytes = 1024;

template <size_t kHalf, size_t... kLane>
Floats interleave(Floats a, Floats b, std::index_sequence<kLane...>) {
  return Floats{(kLane % 2 ? b : a)[kHalf * kLanes / 2 + kLane / 2]...};
}

// A square of kLanes x kLanes. Each round of interleaving moves one bit of the index.
template <typename T>
void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  std::array<Floats, kLanes> rows, mixed;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_stride);
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      mixed[2 * i + 1] = interleave<1>(rows[i], rows[i + kLanes / 2], lanes);
    }
    rows = mixed;
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) store(to + i * to_stride, rows[i]);
}

// Part of the input, stored by rows or by columns.
template <typename T>
struct Slice {
  const T* first;
  int64_t rows, columns, row_stride, column_stride;

  // Row by row, with zeros up to `depth`.
  void copy(T* to, int64_t stride, int64_t depth) const {
    const bool by_rows = column_stride == 1;
    const int64_t squared_rows = by_rows ? 0 : rows - rows % kLanes;
    const int64_t squared_columns = columns - columns % kLanes;
    for (int64_t j = 0; j < squared_columns; j += kLanes) {
      for (int64_t i = 0; i < squared_rows; i += kLanes) {
        transpose_square(first + i + j * column_stride, column_stride, to + i * stride + j, stride);
      }
    }
    for (int64_t i = 0; i < rows; ++i, to += stride) {
      const T* row = first + i * row_stride;
      if (by_rows) std::copy_n(row, columns, to);
      const int64_t copied = by_rows ? columns : i < squared_rows ? squared_columns : 0;
      for (int64_t j = copied; j < columns; ++j) to[j] = row[j * column_stride];
      std::fill(to + columns, to + depth, T(0));
    }
  }

  // One of `parts` equal shares, to be spread between products.
  void prefetch_part(int64_t part, int64_t parts) const {
    const bool by_rows = column_stride == 1;
    const int64_t lines = by_rows ? rows : columns, stride = by_rows ? row_stride : column_stride;
    for (int64_t line = lines * part / parts; line < lines * (part + 1) / parts; ++line) {
      prefetch(first + line * stride, by_rows ? columns : rows);
    }
  }
};

template <typename T>
void run_gemm(const at::Tensor& input, const at::Tensor& panels, const at::Tensor& bias,
              const at::Tensor& output) {
  // A stride of a power of two would put every row in the same few cache sets.
  constexpr int64_t kSlice = kSliceBytes / sizeof(T), kStride = kSlice + 64 / sizeof(T);
  const int64_t count = input.size(0), inputs = input.size(1), outputs = bias.numel();
  const int64_t depth = round_up(inputs, kDepth);
  const T* x = input.const_data_ptr<T>();
  const T* weights = values<T>(panels, round_up(outputs, kPanel) * depth, "weights");
  const float* biases = values<float>(bias, outputs, "bias");
  T* y = const_cast<T*>(values<T>(output, count * outputs, "the result"));
  const int64_t across = round_up(outputs, kTileColumns) / kTileColumns;
  const int64_t down = round_up(round_up(count, kTileRows) / kTileRows, at::get_num_threads());
  const int64_t height = round_up(round_up(count, down) / down, kLanes);

  const auto slice = [&](int64_t tile, int64_t k) {
    const int64_t top = std::min(tile % down * height, count);
    return Slice<T>{x + top * input.stride(0) + k * input.stride(1), std::min(height, count - top),
                    std::min(kSlice, inputs - k), input.stride(0), input.stride(1)};
  };
  at::parallel_for(0, down * across, 1, [&](int64_t begin, int64_t end) {
    const Scratch<T> block(height * kStride);
    const Scratch<float> sums(height * kTileColumns);
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t top = tile % down * height, left = tile / down * kTileColumns;
      const int64_t parts = round_up(std::min(kTileColumns, outputs - left), kPanel) / kPanel;
      for (int64_t k = 0; k < depth && top < count; k += kSlice) {
        const int64_t steps = std::min(kSlice, depth - k);
        const Slice<T> now = slice(tile, k);
        const Slice<T> next = k + steps < depth ? slice(tile, k + steps) : slice(tile + 1, 0);
        now.copy(block.at(0), kStride, steps);
        for (int64_t part = 0; part < parts; ++part) {
          const int64_t column = left + part * kPanel;
          float* panel_sums = sums.at(part * height * kPanel);
          next.prefetch_part(part, parts);
          at::native::cpublas::brgemm(now.rows, kPanel, steps, kStride, kPanel, kPanel,
                                      /*add_C=*/k > 0, block.at(0),
                                      weights + column * depth + k * kPanel, panel_sums,
                                      kPairInterleaved<T>);
        }
      }
      // Row by row, since memory takes a long run of writes much faster than many short ones.
      for (int64_t row = top; row < std::min(top + height, count); ++row) {
        for (int64_t part = 0; part < parts; ++part) {
          const int64_t column = left + part * kPanel;
          finish_row<T>(sums.at((part * height + row - top) * kPanel), biases + column, nullptr,
                        std::min(kPanel, outputs - column), y + row * outputs + column);
        }
      }
    }
    finish_multiplying<T>();
  });
}

void gemm(const at::Tensor& x, const at::Tensor& panels, const at::Tensor& bias,
          const at::Tensor& out) {
  TORCH_CHECK(x.dim() == 2 && x.numel() > 0, "gemm: the input must be a matrix, not ", x.sizes());
  using BF16 = c10::BFloat16;
  const auto run = panels.scalar_type() == at::kBFloat16 ? run_gemm<BF16> : run_gemm<float>;
  run(x.stride(0) == 1 || x.stride(1) == 1 ? x : x.contiguous(), panels, bias, out);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def("gemm(Tensor x, Tensor panels, Tensor bias, Tensor(a!) out) -> ()");
  library.impl("gemm", c10::DispatchKey::CPU, gemm);
}

}  // namespace halfproof
