// One link of a dot product's chain, in each kind of arithmetic. Products and attention are written over these.
//
// `add(sums, operand, word)` multiplies each lane of a loaded operand by one 32-bit word. In float32 a lane and the
// word are one value each. In the 16-bit kinds they are `kValues` = 2 neighbours along the sum.

#pragma once

#include "instructions.h"

namespace hotshoe {

template <typename Element>
struct FloatStep {
  using Stored = Element;
  using Sums = Vec;
  static constexpr int kValues = 1;

  HOTSHOE_INLINE static Vec operand(const Stored* lanes) { return load(lanes); }
  HOTSHOE_INLINE static Vec add(Vec sums, Vec operand, const float* word) {
    return multiply_add(splat(*word), operand, sums);
  }
};

struct PairStep {
  using Stored = uint16_t;
  static constexpr int kValues = 2;

  HOTSHOE_INLINE static Bits operand(const void* lanes) { return read<Bits>(lanes); }
  HOTSHOE_INLINE static Bits repeat(const float* word) { return Bits{} + read<uint32_t>(word); }
};

// Keeps the low half of each lane.
HOTSHOE_INLINE Halves to_halves(Bits lanes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i low = bit_cast<__m256i>(lanes & 0xffff);
  return bit_cast<Halves>(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#else
  return __builtin_convertvector(lanes, Halves);
#endif
}

HOTSHOE_INLINE void store(void* target, Halves halves) { std::memcpy(target, &halves, sizeof(halves)); }

#if defined(HOTSHOE_BFLOAT16)
struct BFloat16Step : PairStep {
  using Sums = Vec;

  HOTSHOE_INLINE static Bits round(Vec values) { return to_bfloat16(values) >> 16; }
  HOTSHOE_INLINE static Vec add(Vec sums, Bits operand, const float* word) {
    return dot_bfloat16s(sums, operand, repeat(word));
  }
};
#endif

#if defined(__AVX2__)
// The sums are exact. They may wrap on the way, but must end in range.
struct Int16Step : PairStep {
  using Sums = Bits;

  HOTSHOE_INLINE static Bits round(Vec values) { return bit_cast<Bits>(values + 0x1.8p23f) & 0xffff; }
  HOTSHOE_INLINE static Bits add(Bits sums, Bits operand, const float* word) {
#if defined(HOTSHOE_VNNI)
    return dot_shorts(sums, operand, repeat(word));
#elif defined(__AVX512F__)
    sums += bit_cast<Bits>(_mm512_madd_epi16(bit_cast<__m512i>(operand), bit_cast<__m512i>(repeat(word))));
#else
    sums += bit_cast<Bits>(_mm256_madd_epi16(bit_cast<__m256i>(operand), bit_cast<__m256i>(repeat(word))));
#endif
    settle(sums);
    return sums;
  }
};
#endif

HOTSHOE_INLINE Vec to_floats(Vec sums) { return sums; }
HOTSHOE_INLINE Vec to_floats(Bits sums) { return __builtin_convertvector(bit_cast<Ints>(sums), Vec); }

}  // namespace hotshoe
