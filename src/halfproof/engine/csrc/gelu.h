// Both forms of GELU, on a vector of floats.
#pragma once

#include "lanes.h"

namespace halfproof {

constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;  // 2u's coefficients
// Past these, sigmoid(2u) is 0 or 1 in FP32. Clamping keeps infinities and slow subnormals out.
constexpr float kLowest = -9.9f, kHighest = 6.f;

// 2^t for |t| < 126. The fast polynomial is within 1.1e-4, under half of an FP16 step.
template <bool kFast>
Floats power_of_two(Floats t) {
  const Floats shifted = t + kIntegerInLowBits;
  const Floats r = t - (shifted - kIntegerInLowBits);
  Floats series;
  if constexpr (kFast) {
    series = 1.f + r * (0.69328293f + r * (0.24221096f + r * 0.05500893f));
  } else {
    const Floats tail = 9.61812911e-3f + r * (1.33904e-3f + r * 1.54035304e-4f);
    series = 1.f + r * (0.69314718f + r * (0.24022651f + r * (5.55035e-2f + r * tail)));
  }
  return (Floats)((Words)series + ((Words)shifted << 23));
}

inline Floats clamp_for_gelu(Floats x) {
  return larger(splat(kLowest), smaller(splat(kHighest), x));
}

// -2u as a power of 2.
inline Floats gelu_exponent(Floats clamped) {
  constexpr float kToBase2 = -1.44269504f;
  return clamped * (kToBase2 * kLinear + kToBase2 * kCubic * (clamped * clamped));
}

// The tanh form, as x * sigmoid(2u) with u = sqrt(2 / pi) (x + 0.044715 x^3). That needs one
// exponential, and does not cancel in the left tail as 1 + tanh(u) does. With kSlope it gives the
// derivative. A NaN in x reaches either through the last product.
template <bool kFast, bool kSlope>
Floats gelu_tanh(Floats x) {
  const Floats clamped = clamp_for_gelu(x), square = clamped * clamped;
  const Floats odds = power_of_two<kFast>(gelu_exponent(clamped));
  const Floats gate = kFast ? rough_reciprocal(1.f + odds) : 1.f / (1.f + odds);
  const Floats value =
      kSlope ? gate * (1.f + odds * gate * clamped * (kLinear + 3 * kCubic * square)) : x * gate;
  return x < kLowest ? Floats{} : value;
}

// The exact form, as max(x, 0) - |x| Phi(-|x|). The series is a minimax fit to log Phi(-a) on
// [0, 6], and adds at most 4e-8 to the result's error.
inline Floats gelu_erf(Floats x) {
  const Floats a = smaller(splat(6.f), larger(-x, x));
  Floats series = splat(-9.636034e-7f);
  for (const float term : {1.5727777e-5f, -7.649261e-5f, -2.1504684e-4f, 5.0425055e-3f,
                           -0.03648075f, -0.31827098f, -0.7978884f, -0.6931471f}) {
    series = series * a + term;
  }
  return larger(Floats{}, x) - a * exp_plus(series, 0.f);
}

}  // namespace halfproof
