// Matrix products on oneDNN's BRGEMM micro-kernel, which picks AVX2, AVX-512 or AMX by itself.
// panels.py lays the weights out.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/native/CPUBlas.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <functional>

#include "lanes.h"

namespace halfproof {

constexpr int64_t kPanel = 64;  // columns that one micro-kernel call produces
constexpr int64_t kDepth = 32;  // inner sizes are padded to this, a whole AMX tile
// oneDNN generates code for each row count, and a block of sums should stay in L2.
constexpr int64_t kMaxRows = 64;

template <typename T>
constexpr bool kPairInterleaved = !std::is_same_v<T, float>;

template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t size) : memory_(c10::GetCPUAllocator()->allocate(size * sizeof(T))) {}
  static Scratch zeros(int64_t size) {
    Scratch scratch(size);
    std::memset(scratch.memory_.get(), 0, size * sizeof(T));
    return scratch;
  }
  T* at(int64_t offset) const { return static_cast<T*>(memory_.get()) + offset; }

 private:
  c10::DataPtr memory_;
};

// The rows of a contiguous input, which is either in the operands' type or in FP32.
template <typename T>
class Rows {
 public:
  Rows() = default;
  explicit Rows(const at::Tensor& x) : size(x.size(-1)), depth(round_up(size, kDepth)) {
    if (x.scalar_type() == c10::CppTypeToScalarType<T>::value) ready_ = x.const_data_ptr<T>();
    else fp32_ = x.const_data_ptr<float>();
  }

  void copy_padded(int64_t row, T* to) const {
    if (ready_) std::copy_n(ready_ + row * size, size, to);
    else convert(fp32_ + row * size, size, to);
    std::fill(to + size, to + depth, T(0));
  }

  int64_t size = 0, depth = 0;

 private:
  const T* ready_ = nullptr;
  const float* fp32_ = nullptr;
};

template <typename T>
void multiply(int64_t rows, int64_t depth, int64_t columns, const T* a, const T* panels, float* c) {
  for (int64_t column = 0; column < columns; column += kPanel) {
    at::native::cpublas::brgemm(rows, kPanel, depth, depth, kPanel, columns, /*add_C=*/false, a,
                                panels + column * depth, c + column, kPairInterleaved<T>);
  }
}

template <typename Y, typename Activation = std::identity>
void finish_row(const float* sums, const float* biases, const Y* residuals, int64_t width, Y* y,
                Activation activate = {}) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    const Floats sum = activate(load(sums + i) + load(biases + i));
    store_quickly(y + i, residuals ? sum + load(residuals + i) : sum);
  }
  for (; i < width; ++i) {
    const Floats sum = activate(splat(sums[i] + biases[i]));
    y[i] = sum[0] + (residuals ? float(residuals[i]) : 0.f);
  }
}

// Into L2, where it does not push out what is being worked on.
template <typename T>
void prefetch(const T* first, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i, 0, 2);
}

// A thread that multiplied must hand back the AMX tiles.
template <typename T>
void finish_multiplying() {
  at::native::cpublas::brgemm_release(kPairInterleaved<T>);
}

using Optional = std::optional<at::Tensor>;

// Checks the tensor's size, since a kernel trusts it from here on.
template <typename T>
const T* values(const at::Tensor& tensor, int64_t count, const char* name) {
  TORCH_CHECK(tensor.is_contiguous() && tensor.numel() == count, "halfproof: ", name, " must be ",
              count, " contiguous values, not ", tensor.sizes());
  return tensor.const_data_ptr<T>();
}

}  // namespace halfproof
