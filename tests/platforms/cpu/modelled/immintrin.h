// A software model of the AVX-512 intrinsics that the kernels use, for processors with AVX2. It stands in for the
// compiler's header. Each follows its description in Intel's manual, by halves where AVX2 has the same operation.

#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#include <cstdint>
#include <cstring>

#if defined(MODEL_AVX512)
#define __AVX512F__ 1

namespace model {

using Floats = float __attribute__((vector_size(64)));
using Words = int32_t __attribute__((vector_size(64)));

template <typename Half, typename Whole>
inline Half half(const Whole& whole, int index) {
  Half part;
  std::memcpy(&part, reinterpret_cast<const char*>(&whole) + index * sizeof(Half), sizeof(Half));
  return part;
}

template <typename Whole, typename Half>
inline Whole join(Half low, Half high) {
  const Half both[2] = {low, high};
  return half<Whole>(both, 0);
}

#define MODEL_BY_HALVES(Whole, Half, name)                                 \
  inline Whole name(Whole a, Whole b) {                                    \
    return join<Whole>(_mm256_##name(half<Half>(a, 0), half<Half>(b, 0)),  \
                       _mm256_##name(half<Half>(a, 1), half<Half>(b, 1))); \
  }
MODEL_BY_HALVES(Floats, __m256, max_ps)
MODEL_BY_HALVES(Floats, __m256, min_ps)
MODEL_BY_HALVES(__m512i, __m256i, madd_epi16)
MODEL_BY_HALVES(__m512i, __m256i, maddubs_epi16)
MODEL_BY_HALVES(__m512i, __m256i, shuffle_epi8)

inline Floats fmadd_ps(Floats a, Floats b, Floats c) {
  return join<Floats>(_mm256_fmadd_ps(half<__m256>(a, 0), half<__m256>(b, 0), half<__m256>(c, 0)),
                      _mm256_fmadd_ps(half<__m256>(a, 1), half<__m256>(b, 1), half<__m256>(c, 1)));
}

inline Floats cvtph_ps(__m256i halves) {
  return join<Floats>(_mm256_cvtph_ps(half<__m128i>(halves, 0)), _mm256_cvtph_ps(half<__m128i>(halves, 1)));
}

inline __m256i cvtps_ph(Floats values, int rounding) {
  if (rounding != _MM_FROUND_TO_NEAREST_INT) __builtin_trap();
  return join<__m256i>(_mm256_cvtps_ph(half<__m256>(values, 0), 0), _mm256_cvtps_ph(half<__m256>(values, 1), 0));
}

inline __m512i cvtepi8_epi32(__m128i bytes) {
  return join<__m512i>(_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)));
}

inline __m128i cvtepi32_epi8(__m512i words) {
  uint8_t bytes[16];
  for (int i = 0; i < 16; ++i) bytes[i] = half<uint32_t>(words, i) & 0xff;
  return half<__m128i>(bytes, 0);
}

inline __m512i set1_epi32(int32_t value) { return join<__m512i>(_mm256_set1_epi32(value), _mm256_set1_epi32(value)); }

inline Floats permutexvar_ps(__m512i indices, Floats table) {
  Floats found = {};
  for (int i = 0; i < 16; ++i) found[i] = table[half<int32_t>(indices, i) & 15];
  return found;
}

inline Floats mask_loadu_ps(Floats others, uint16_t mask, const float* source) {
  for (int i = 0; i < 16; ++i) others[i] = mask >> i & 1 ? source[i] : others[i];
  return others;
}

inline void mask_storeu_ps(float* target, uint16_t mask, Floats values) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) target[i] = values[i];
  }
}

}  // namespace model

#undef _mm512_cvtps_ph
#define _mm512_cvtepi32_epi8 model::cvtepi32_epi8
#define _mm512_cvtepi8_epi32 model::cvtepi8_epi32
#define _mm512_cvtph_ps model::cvtph_ps
#define _mm512_cvtps_ph model::cvtps_ph
#define _mm512_fmadd_ps model::fmadd_ps
#define _mm512_madd_epi16 model::madd_epi16
#define _mm512_maddubs_epi16 model::maddubs_epi16
#define _mm512_mask_loadu_ps model::mask_loadu_ps
#define _mm512_mask_storeu_ps model::mask_storeu_ps
#define _mm512_max_ps model::max_ps
#define _mm512_min_ps model::min_ps
#define _mm512_permutexvar_ps model::permutexvar_ps
#define _mm512_set1_epi32 model::set1_epi32
#define _mm512_shuffle_epi8 model::shuffle_epi8
#endif

#if defined(MODEL_VNNI) && defined(MODEL_AVX512)
#define __AVX512VNNI__ 1
#elif defined(MODEL_VNNI)
#define __AVXVNNI__ 1
#endif
