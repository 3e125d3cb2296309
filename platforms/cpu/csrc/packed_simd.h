// Dot products of unsigned codes and signed activations, four to a lane.
//
// A chain is a few of them, added up before a group's scale is applied. It starts from `chain_start`, which takes the
// codes' zero point off. Every instruction set gives the exact sum.

#pragma once

#include "integer_simd.h"

namespace hotshoe {

using FourInts = int32_t __attribute__((vector_size(16)));

#if defined(__AVX2__) && !defined(HOTSHOE_VNNI)

// A lane holds two sums of 16 bits, so a product takes two instructions instead of four. Sums may wrap on the way, but
// must end in range: levels up to 16 in size allow a chain of 8 quads, and those up to 32 one of 4.
constexpr bool kMultipliesWholeBytes = false;
using Chain = uint16_t __attribute__((vector_size(4 * kLanes)));
using Codes = Bits;
using CodeQuad = uint32_t;

HOTSHOE_INLINE Codes to_codes(Bits bytes) { return bytes; }
HOTSHOE_INLINE void store_code_quads(CodeQuad* quads, const void* bytes) { std::memcpy(quads, bytes, kLanes); }

// `sums` has the total of the activations at each of a quad's four places.
HOTSHOE_INLINE uint32_t chain_start(FourInts sums, int32_t zero) {
  const uint32_t low = (sums[0] + sums[1]) * -zero, high = (sums[2] + sums[3]) * -zero;
  return (low & 0xffff) | high << 16;
}

HOTSHOE_INLINE Chain chain_add(Codes codes, CodeQuad x, Chain chain) {
#if defined(__AVX512F__)
  return chain + bit_cast<Chain>(_mm512_maddubs_epi16(bit_cast<__m512i>(codes), _mm512_set1_epi32(x)));
#else
  return chain + bit_cast<Chain>(_mm256_maddubs_epi16(bit_cast<__m256i>(codes), _mm256_set1_epi32(x)));
#endif
}

HOTSHOE_INLINE Bits to_factor(Ints scales) { return (bit_cast<Bits>(scales) & 0xffff) | bit_cast<Bits>(scales) << 16; }

HOTSHOE_INLINE Ints chain_times(Chain chain, Bits factor) {
#if defined(__AVX512F__)
  return bit_cast<Ints>(_mm512_madd_epi16(bit_cast<__m512i>(chain), bit_cast<__m512i>(factor)));
#else
  return bit_cast<Ints>(_mm256_madd_epi16(bit_cast<__m256i>(chain), bit_cast<__m256i>(factor)));
#endif
}

#else

constexpr bool kMultipliesWholeBytes = true;
using Chain = Ints;
using Codes = Operand;
using CodeQuad = Quad;

HOTSHOE_INLINE Codes to_codes(Bits bytes) { return to_operand(bytes); }
HOTSHOE_INLINE void store_code_quads(CodeQuad* quads, const void* bytes) { store_quads(quads, bytes); }
HOTSHOE_INLINE uint32_t chain_start(FourInts sums, int32_t zero) {
  return (sums[0] + sums[1] + sums[2] + sums[3]) * -zero;
}
HOTSHOE_INLINE Chain chain_add(const Codes& codes, const CodeQuad& x, Chain chain) { return dot_add(codes, x, chain); }
HOTSHOE_INLINE Bits to_factor(Ints scales) { return bit_cast<Bits>(scales); }
HOTSHOE_INLINE Ints chain_times(Chain chain, Bits factor) { return chain * bit_cast<Ints>(factor); }

#endif

}  // namespace hotshoe
