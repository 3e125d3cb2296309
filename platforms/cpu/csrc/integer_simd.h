// Dot products of signed bytes, four to a lane. Every instruction set gives the exact sum.

#pragma once

#include "instructions.h"

namespace hotshoe {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

using NarrowBytes = int8_t __attribute__((vector_size(kLanes)));

// For values that fit.
HOTSHOE_INLINE NarrowBytes to_bytes(Ints values) {
#if defined(__AVX512F__)
  return bit_cast<NarrowBytes>(_mm512_cvtepi32_epi8(bit_cast<__m512i>(values)));  // GCC would move each lane alone
#elif defined(__AVX2__)
  const __m256i both = bit_cast<__m256i>(values);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
  return bit_cast<NarrowBytes>(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  return __builtin_convertvector(values, NarrowBytes);
#endif
}

#if defined(HOTSHOE_VNNI)

// The instruction takes one side unsigned, so weights are raised by this much and each sum starts that far down.
constexpr int32_t kWeightBias = 128;
using Operand = Bits;
using Quad = uint32_t;

HOTSHOE_INLINE Operand to_operand(Bits bytes) { return bytes; }
HOTSHOE_INLINE void store_quads(Quad* quads, const void* bytes) { std::memcpy(quads, bytes, kLanes); }

HOTSHOE_INLINE Ints dot_add(Operand weights, Quad x, Ints sums) {
  return bit_cast<Ints>(dot_bytes(bit_cast<Bits>(sums), weights, Bits{} + x));
}

#elif defined(__AVX2__)

// These multiply in 16 bits, with one side unsigned: see packed_simd.h.
constexpr int32_t kWeightBias = 128;

#elif defined(__aarch64__)

constexpr int32_t kWeightBias = 0;
using Operand = int8x16_t;
using Quad = uint32_t;

HOTSHOE_INLINE Operand to_operand(Bits bytes) { return bit_cast<Operand>(bytes); }
HOTSHOE_INLINE void store_quads(Quad* quads, const void* bytes) { std::memcpy(quads, bytes, kLanes); }

HOTSHOE_INLINE Ints dot_add(Operand weights, Quad x, Ints sums) {
  const int8x16_t repeated = vreinterpretq_s8_u32(vdupq_n_u32(x));
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, weights, repeated);
#else
  const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(repeated)), high = vmull_high_s8(weights, repeated);
  return vpadalq_s16(sums, vpaddq_s16(low, high));  // activations stop at 127, so two products fit in 16 bits
#endif
}

#else

// With no instruction for bytes, the even and the odd ones are widened to 16 bits.
constexpr int32_t kWeightBias = 0;
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
struct Operand {
  Shorts even, odd;
};
struct Quad {
  int16_t even[2], odd[2];
};

HOTSHOE_INLINE Operand to_operand(Bits bytes) {
  return {bit_cast<Shorts>(bytes << 8) >> 8, bit_cast<Shorts>(bytes) >> 8};
}

HOTSHOE_INLINE void store_quads(Quad* quads, const void* bytes) {
  const auto* x = static_cast<const int8_t*>(bytes);
  for (int i = 0; i < kLanes; i += 4) quads[i / 4] = {{x[i], x[i + 2]}, {x[i + 1], x[i + 3]}};
}

HOTSHOE_INLINE Ints dot_pairs(Shorts weights, const int16_t (&x)[2]) {
  return (bit_cast<Ints>(bit_cast<Bits>(weights) << 16) >> 16) * x[0] + (bit_cast<Ints>(weights) >> 16) * x[1];
}

HOTSHOE_INLINE Ints dot_add(const Operand& weights, const Quad& x, Ints sums) {
  return sums + dot_pairs(weights.even, x.even) + dot_pairs(weights.odd, x.odd);
}

#endif

HOTSHOE_INLINE Bits add_weight_bias(Bits bytes) { return bytes ^ kWeightBias * 0x01010101u; }

// Replaces each byte, which is below 16, by that entry of `table`. The table repeats every 16 bytes.
HOTSHOE_INLINE Bits look_up_bytes(Bits table, Bits codes) {
#if defined(__AVX512F__)
  return bit_cast<Bits>(_mm512_shuffle_epi8(bit_cast<__m512i>(table), bit_cast<__m512i>(codes)));
#elif defined(__AVX2__)
  return bit_cast<Bits>(_mm256_shuffle_epi8(bit_cast<__m256i>(table), bit_cast<__m256i>(codes)));
#elif defined(__aarch64__)
  return bit_cast<Bits>(vqtbl1q_u8(bit_cast<uint8x16_t>(table), bit_cast<uint8x16_t>(codes)));
#else
  Bytes found = bit_cast<Bytes>(codes);
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = bit_cast<Bytes>(table)[found[i]];
  return bit_cast<Bits>(found);
#endif
}

}  // namespace hotshoe
