// Transcendental functions on vectors, good to a few units in float32's last place. NaN in gives NaN out.

#pragma once

#include <initializer_list>
#include <limits>

#include "simd.h"

namespace hotshoe {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// For x up to 88. Exactly 0 below -87, so that masked scores weigh nothing.
HOTSHOE_INLINE Vec bounded_exp(Vec x) {
  const Vec clamped = at_least(x, splat(-87));
  // Adding 1.5 * 2^23 rounds to an integer, which is left in the low bits, here with the exponent's bias.
  const Vec rounder = splat(0x1.8p23f + 127), shifted = multiply_add(clamped, splat(1.44269504f), rounder);
  const Vec power = shifted - rounder;
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Vec rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), clamped));
  // Fitted for the least greatest relative error, 1e-7, over the range of `rest`.
  Vec series = splat(0.00829028866f);
  HOTSHOE_UNROLL
  for (float term : {0.0418981185f, 0.166676377f, 0.499991481f, 0.999999706f, 1.0f})
    series = multiply_add(series, rest, splat(term));
  return x < -87.0f ? Vec{} : series * bit_cast<Vec>(bit_cast<Bits>(shifted) << 23);
}

// The same to one part in 10,000, for results that are rounded to 16 bits. It is exactly 0 below -88.
HOTSHOE_INLINE Vec rough_exp(Vec x) {
  const Vec exponent = at_least(x * 1.44269504f, splat(-127));
  const Vec rounder = splat(0x1.8p23f + 127), shifted = exponent + rounder, rest = exponent - (shifted - rounder);
  Vec series = splat(0.0550089f);
  HOTSHOE_UNROLL
  for (float term : {0.242211f, 0.693283f, 1.0f}) series = multiply_add(series, rest, splat(term));
  return series * bit_cast<Vec>(bit_cast<Bits>(shifted) << 23);
}

// Stops growing at 88.
HOTSHOE_INLINE Vec exp(Vec x) { return bounded_exp(at_most(x, splat(88))); }

HOTSHOE_INLINE Vec tanh(Vec x) {
  // Near zero the closed form cancels, so the series takes over.
  const Vec square = x * x;
  const Vec series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315)));
  return square < 0.03f ? series : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
HOTSHOE_INLINE Vec normal_cdf(Vec x) {
  const Vec z = (x < 0.0f ? -x : x) * 0.70710678f, t = 1.0f / multiply_add(z, splat(0.3275911f), splat(1));
  Vec series = splat(1.061405429f);
  HOTSHOE_UNROLL
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = multiply_add(series, t, splat(term));
  }
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

}  // namespace hotshoe
