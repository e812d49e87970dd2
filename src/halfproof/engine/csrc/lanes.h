// Vectors of floats at the widest size that the build allows, in the compiler's own vector types.
// Unlike ATen's fast exponential, everything here passes NaN on: a gate must not hide one.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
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

// Adding 1.5 * 2^23 rounds a float to an integer, and leaves that in the low bits.
constexpr float kIntegerInLowBits = 12582912.f;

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
#if defined(__AVX2__) && !defined(__AVX512F__)  // where GCC takes ten instructions to narrow
  const __m256i words = (__m256i)(rounded >> 16);
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
#else
  const Halves halves = __builtin_convertvector(rounded >> 16, Halves);
#endif
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
}

#if defined(__AVX512F__)
inline Floats load(const c10::BFloat16* from) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_epi16(from)) << 16);
}
inline Floats load(const c10::Half* from) { return _mm512_cvtph_ps(_mm256_loadu_epi16(from)); }
inline void store(c10::Half* to, Floats value) {
  _mm256_storeu_epi16(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#else
inline Floats load(const c10::BFloat16* from) {
#if defined(__AVX2__)  // GCC would widen each half of the vector apart
  return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)) << 16);
#else
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  return (Floats)(__builtin_convertvector(halves, Words) << 16);
#endif
}
#if defined(__AVX2__)
inline Floats load(const c10::Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}
inline void store(c10::Half* to, Floats value) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#else
inline Floats load(const c10::Half* from) { return Floats{from[0], from[1], from[2], from[3]}; }
inline void store(c10::Half* to, Floats value) {
  for (int64_t i = 0; i < kLanes; ++i) to[i] = value[i];
}
#endif
#endif

// May turn a subnormal into 0, where that saves five instructions.
template <typename T>
void store_quickly(T* to, Floats value) {
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<T, c10::BFloat16>) {
    return _mm256_storeu_epi16(to, (__m256i)_mm512_cvtneps_pbh(value));
  }
#endif
  store(to, value);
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
inline Floats rough_reciprocal(Floats x) { return _mm512_rcp14_ps(x); }  // within 2^-14
#elif defined(__AVX2__)
inline Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats rough_reciprocal(Floats x) { return 1.f / x; }  // AVX2's own is only within 2^-12
#else
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats rough_reciprocal(Floats x) { return 1.f / x; }
#endif

#if defined(__AVX512F__)
inline float largest_lane(Floats x) { return _mm512_reduce_max_ps(x); }
inline float sum_of_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
#else
inline float largest_lane(Floats x) {
  for (int64_t i = 1; i < kLanes; ++i) x[0] = x[i] > x[0] ? x[i] : x[0];
  return x[0];
}
inline float sum_of_lanes(Floats x) {
  for (int64_t i = 1; i < kLanes; ++i) x[0] += x[i];
  return x[0];
}
#endif

// exp(x) + offset, saturating past |x| = 80. An offset of -1 keeps its relative accuracy near 0.
inline Floats exp_plus(Floats x, float offset) {
  x = larger(splat(-80.f), smaller(splat(80.f), x));
  // x = n ln 2 + r
  const Floats shifted = x * 1.44269504f + kIntegerInLowBits;
  const Floats n = shifted - kIntegerInLowBits;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats square = r * r;
  const Floats tail = (1.f / 24 + r * (1.f / 120)) + square * (1.f / 720);
  const Floats series = r + square * ((1.f / 2 + r * (1.f / 6)) + square * tail);
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return power * series + (power + offset);
}

inline Floats exp(Floats x) { return x < -80.f ? Floats{} : exp_plus(x, 0.f); }
inline Floats expm1(Floats x) { return exp_plus(x, -1.f); }

inline Floats sigmoid(Floats x) { return 1.f / (2.f + expm1(-x)); }

inline Floats tanh(Floats x) {
  const Floats grown = expm1(x + x);
  return grown / (grown + 2.f);
}

}  // namespace halfproof
