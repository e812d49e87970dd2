// The tanh form of GELU over a whole tensor, forward and backward.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "gelu.h"
#include "panels.h"

namespace halfproof {
namespace {

constexpr int64_t kGrain = 1 << 15;

#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr int64_t kStage = 256;

// Three short loops, not one long one, so that the CPU overlaps far more of their iterations.
template <typename T>
void fast_gelu_in_stages(const T* x, T* y) {
  alignas(64) float inputs[kStage], odds[kStage];
#pragma GCC unroll 4
  for (int64_t i = 0; i < kStage; i += kLanes) {
    const Floats input = load(x + i);
    store(inputs + i, input);
    store(odds + i, gelu_exponent(clamp_for_gelu(input)));
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < kStage; i += kLanes) {
    store(odds + i, 1.f + power_of_two<true>(load(odds + i)));
  }
  const auto result = [&](int64_t i) {
    const Floats input = load(inputs + i);
    return input < kLowest ? Floats{} : input / load(odds + i);
  };
#pragma GCC unroll 2
  for (int64_t i = 0; i < kStage; i += 2 * kLanes) {
    if constexpr (std::is_same_v<T, c10::BFloat16>) {
      // Ties round away from zero. A NaN here is x's own, so it has no low bits to carry.
      const auto rounded = [&](int64_t k) { return (__m256i)(((Words)result(k) + 0x8000) >> 16); };
      const __m256i halves = _mm256_packus_epi32(rounded(i), rounded(i + kLanes));
      _mm256_storeu_si256((__m256i*)(y + i), _mm256_permute4x64_epi64(halves, 0b11011000));
    } else {
      store(y + i, result(i));
      store(y + i + kLanes, result(i + kLanes));
    }
  }
}

template <typename T>
void fast_gelu(const T* x, T* y, int64_t count) {
  const int64_t whole = count / kStage * kStage;
  for (int64_t i = 0; i < whole; i += kStage) fast_gelu_in_stages(x + i, y + i);
  if (const int64_t rest = count - whole) {
    T some_x[kStage] = {}, some_y[kStage];
    std::copy_n(x + whole, rest, some_x);
    fast_gelu_in_stages(some_x, some_y);
    std::copy_n(some_y, rest, y + whole);
  }
}
#endif

// `bias` and `upstream` may be null. The last few values go through the same code, padded.
template <typename T, bool kFast, bool kSlope>
void run_span(const T* x, const float* bias, const T* upstream, T* y, int64_t count) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (kFast && !kSlope && !bias) return fast_gelu(x, y, count);
#endif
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
