// The tanh form of GELU over a whole tensor, forward and backward.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "gelu.h"
#include "panels.h"

namespace halfproof {
namespace {

constexpr int64_t kGrain = 1 << 15;

// `bias` and `upstream` may be null. The last few values go through the same code, padded.
template <typename T, bool kFast, bool kSlope>
void run_span(const T* x, const float* bias, const T* upstream, T* y, int64_t count) {
  const int64_t whole = count / kLanes * kLanes;
#pragma GCC unroll 2
  for (int64_t i = 0; i < whole; i += kLanes) {
    const Floats total = bias ? load(x + i) + load(bias + i) : load(x + i);
    const Floats value = gelu_tanh<kFast, kSlope>(total);
    const Floats result = kSlope ? value * load(upstream + i) : value;
    kFast ? store_quickly(y + i, result) : store(y + i, result);
  }
  if (const int64_t rest = count - whole) {
    T some_x[kLanes] = {}, some_upstream[kLanes] = {}, some_y[kLanes];
    float some_bias[kLanes] = {};
    std::copy_n(x + whole, rest, some_x);
    if (bias) std::copy_n(bias + whole, rest, some_bias);
    if (kSlope) std::copy_n(upstream + whole, rest, some_upstream);
    run_span<T, kFast, kSlope>(some_x, bias ? some_bias : nullptr, some_upstream, some_y, kLanes);
    std::copy_n(some_y, rest, y + whole);
  }
}

template <typename T>
void run_gelu(const at::Tensor& input, const Optional& bias, const Optional& upstream, bool fast,
              at::Tensor& output) {
  const int64_t count = input.numel(), width = bias ? input.size(-1) : count;
  const T* x = values<T>(input, count, "x");
  const float* biases = bias ? values<float>(*bias, width, "bias") : nullptr;
  const T* dy = upstream ? values<T>(*upstream, count, "upstream") : nullptr;
  T* y = output.data_ptr<T>();
  const auto run = dy ? (fast ? run_span<T, true, true> : run_span<T, false, true>)
                      : (fast ? run_span<T, true, false> : run_span<T, false, false>);
  at::parallel_for(0, count, kGrain, [&](int64_t at, int64_t end) {
    while (at < end) {  // a row at a time, so that the bias lines up
      const int64_t column = at % width, length = std::min(width - column, end - at);
      run(x + at, biases ? biases + column : nullptr, dy ? dy + at : nullptr, y + at, length);
      at += length;
    }
  });
}

// GELU of x + bias or, given the upstream gradient, the gradient for x.
at::Tensor gelu_cpu(const at::Tensor& x, const Optional& bias, const Optional& upstream, bool fast) {
  at::Tensor y = at::empty(x.sizes(), x.options());
  const auto run = x.scalar_type() == at::kBFloat16 ? run_gelu<c10::BFloat16>
                   : x.scalar_type() == at::kHalf   ? run_gelu<c10::Half>
                                                    : run_gelu<float>;
  run(x, bias, upstream, fast, y);
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def("gelu_cpu(Tensor x, Tensor? bias, Tensor? upstream, bool fast) -> Tensor");
  library.impl("gelu_cpu", c10::DispatchKey::CPU, gelu_cpu);
}

}  // namespace halfproof
