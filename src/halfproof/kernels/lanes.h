// Vectors of floats at the widest size that the build allows, in the compiler's own vector types.
// Unlike ATen's fast exponential, everything here passes NaN on: a gate must not hide one.
#pragma once

#include <c10/util/BFloat16.h>

#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
#include <immintrin.h>
#endif

namespace halfproof {

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr int64_t round_up(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

inline Floats splat(float value) { return value - Floats{}; }

inline Floats load(const float* from) {
  Floats value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

// Rounds to the nearest value, ties to even.
inline void store(c10::BFloat16* to, Floats value) {
  const Words bits = (Words)value;
  const Words rounded = value == value ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000;
  const Halves halves = __builtin_convertvector(rounded >> 16, Halves);
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
}

template <typename T>
void convert(const float* from, int64_t count, T* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  for (; i < count; ++i) to[i] = from[i];
}

// Both give `b` when either is NaN. GCC would spend two instructions on each of the plain forms.
#if defined(__AVX512F__)
inline Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
#else
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
#endif

// exp(x) - 1, which keeps its relative accuracy near zero. It saturates past |x| = 80.
inline Floats expm1(Floats x) {
  x = larger(splat(-80.f), smaller(splat(80.f), x));
  // x = n ln 2 + r. Adding 1.5 * 2^23 leaves the integer n in the low bits.
  const Floats shifted = x * 1.44269504f + 12582912.f;
  const Floats n = shifted - 12582912.f;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats square = r * r;
  const Floats tail = (1.f / 24 + r * (1.f / 120)) + square * (1.f / 720);
  const Floats series = r + square * ((1.f / 2 + r * (1.f / 6)) + square * tail);
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return power * series + (power - 1.f);
}

inline Floats sigmoid(Floats x) { return 1.f / (2.f + expm1(-x)); }

inline Floats tanh(Floats x) {
  const Floats grown = expm1(x + x);
  return grown / (grown + 2.f);
}

}  // namespace halfproof
