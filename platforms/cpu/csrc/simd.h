// The vector type, as wide as the instruction set that this library is compiled for. All that differs
// between instruction sets is in this file, instructions.h, dot_steps.h, integer_simd.h and packed_simd.h.

#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#if defined(__AVX2__)
// GCC 12 warns about the deliberately undefined values in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Arrays of accumulators stay in registers only if the loops over them are unrolled.
#define HOTSHOE_UNROLL _Pragma("GCC unroll 16")
#define HOTSHOE_INLINE inline __attribute__((always_inline))

namespace hotshoe {

// A tile is kTileRows by two vectors of accumulators: as many as fit in the registers beside the operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 8;
#else
constexpr int kLanes = 4, kTileRows = 4;
#endif
constexpr int kPanelColumns = 2 * kLanes;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

template <typename T>
HOTSHOE_INLINE T read(const void* source) {
  T value;
  std::memcpy(static_cast<void*>(&value), source, sizeof(T));
  return value;
}

template <typename To, typename From>
HOTSHOE_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

// Subtracting zero keeps every value, -0 included, so this compiles to a plain broadcast.
HOTSHOE_INLINE Vec splat(float value) { return value - Vec{}; }

HOTSHOE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both return `value` if it is NaN.
HOTSHOE_INLINE Vec at_least(Vec value, Vec floor) {
#if defined(__AVX512F__)
  return _mm512_max_ps(floor, value);
#elif defined(__AVX2__)
  return _mm256_max_ps(floor, value);
#else
  return floor > value ? floor : value;
#endif
}

HOTSHOE_INLINE Vec at_most(Vec value, Vec ceiling) {
#if defined(__AVX512F__)
  return _mm512_min_ps(ceiling, value);
#elif defined(__AVX2__)
  return _mm256_min_ps(ceiling, value);
#else
  return ceiling < value ? ceiling : value;
#endif
}

HOTSHOE_INLINE Vec widen(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(bit_cast<__m256i>(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(halves));
#elif defined(__aarch64__)
  return vcvt_f32_f16(bit_cast<float16x4_t>(halves));
#else
  const Bits bits = __builtin_convertvector(halves, Bits), magnitude = (bits & 0x7fff) << 13;
  const Bits finite = bit_cast<Bits>(bit_cast<Vec>(magnitude) * 0x1p112f);  // moves the exponent's bias
  return bit_cast<Vec>((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

// Rounds to the nearest float16, ties to even, and saturates instead of overflowing.
HOTSHOE_INLINE Halves narrow(Vec value) {
  value = at_most(at_least(value, splat(-65504)), splat(65504));
#if defined(__AVX512F__)
  return bit_cast<Halves>(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return bit_cast<Halves>(vcvt_f16_f32(value));
#else
  const Bits bits = bit_cast<Bits>(value), magnitude = bits & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Vec>(magnitude) + 0.5f) & 0x7ff;  // 0.5's last bit is 2^-24
  const Bits finite = magnitude < 113u << 23 ? subnormal : normal;
  return __builtin_convertvector((magnitude > 0x7f800000 ? Bits{} + 0x7e00 : finite) | (bits >> 16 & 0x8000), Halves);
#endif
}

// Rounds to the nearest bfloat16, ties to even, and leaves it in the high half of its lane.
HOTSHOE_INLINE Bits to_bfloat16(Vec value) {
  const Bits bits = bit_cast<Bits>(value);
  return (value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

HOTSHOE_INLINE Vec load(const float* source) { return read<Vec>(source); }
HOTSHOE_INLINE Vec load(const Float16* source) { return widen(read<Halves>(source)); }
HOTSHOE_INLINE void store(float* target, Vec value) { std::memcpy(target, &value, sizeof(value)); }
HOTSHOE_INLINE void store(Float16* target, Vec value) {
  const Halves halves = narrow(value);
  std::memcpy(target, &halves, sizeof(halves));
}

HOTSHOE_INLINE Ints load_signed(const uint8_t* bytes) {
#if defined(__AVX512F__)
  return bit_cast<Ints>(_mm512_cvtepi8_epi32(read<__m128i>(bytes)));
#elif defined(__AVX2__)
  return bit_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(bytes))));
#else
  return __builtin_convertvector(read<int8_t __attribute__((vector_size(kLanes)))>(bytes), Ints);
#endif
}

HOTSHOE_INLINE Ints load_unsigned(const uint8_t* bytes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return bit_cast<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(bytes))));
#else
  return load_signed(bytes) & 0xff;
#endif
}

struct FloatTable {
  Vec parts[16 / kLanes];
};

// Reads only the low four bits of each code.
HOTSHOE_INLINE Vec look_up(const FloatTable& table, Ints codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(bit_cast<__m512i>(codes), table.parts[0]);
#elif defined(__AVX2__)
  const auto from = [&](Vec part) { return _mm256_permutevar8x32_ps(part, bit_cast<__m256i>(codes)); };
  return _mm256_blendv_ps(from(table.parts[0]), from(table.parts[1]), bit_cast<Vec>(bit_cast<Bits>(codes) << 28));
#else
  Vec found = {};
  for (int i = 0; i < kLanes; ++i) found[i] = table.parts[(codes[i] & 15) / kLanes][codes[i] & (kLanes - 1)];
  return found;
#endif
}

#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)  // which does not see masked accesses
#define HOTSHOE_MASKED_TAILS
#endif

// These touch only `count` values if that is less than a vector. A tail thus goes through the same
// arithmetic as the rest of its row.
HOTSHOE_INLINE Vec load(const float* source, int64_t count, float filler = 0) {
  if (count >= kLanes) return load(source);
#if defined(HOTSHOE_MASKED_TAILS)
  return _mm512_mask_loadu_ps(splat(filler), (1u << count) - 1, source);
#else
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? source[i] : filler;
  return load(lanes);
#endif
}

HOTSHOE_INLINE void store(float* target, Vec value, int64_t count) {
  if (count >= kLanes) return store(target, value);
#if defined(HOTSHOE_MASKED_TAILS)
  _mm512_mask_storeu_ps(target, (1u << count) - 1, value);
#else
  float lanes[kLanes];
  store(lanes, value);
  for (int i = 0; i < count; ++i) target[i] = lanes[i];
#endif
}

// Calls body(first, count) for each vector of a row. `count` is a constant but for the tail.
template <typename Body>
HOTSHOE_INLINE void for_vectors(int64_t size, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) body(first, kLanes);
  if (first < size) body(first, size - first);
}

template <int Distance, typename Vector, int... Lane>
HOTSHOE_INLINE Vector swap_lanes(Vector value, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(value, value, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(value, Ints{(Lane ^ Distance)...});
#endif
}

// Combines all the lanes, half with half, and leaves the result in each.
template <int Distance = kLanes / 2, typename Vector, typename Combine>
HOTSHOE_INLINE Vector reduce(Vector value, Combine combine) {
  value = combine(value, swap_lanes<Distance>(value, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (Distance > 1) value = reduce<Distance / 2>(value, combine);
  return value;
}

HOTSHOE_INLINE float lane_sum(Vec value) { return reduce(value, std::plus{})[0]; }
HOTSHOE_INLINE float lane_max(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return at_least(a, b); })[0];
}

// The largest magnitude. Magnitudes order like their bits, with NaN above all, so that it reaches a scale.
HOTSHOE_INLINE float peak_of(const float* x, int64_t size) {
  const auto larger = [](Bits a, Bits b) { return a > b ? a : b; };
  Bits highest = {};
  for_vectors(size,
              [&](int64_t i, int64_t n) { highest = larger(highest, bit_cast<Bits>(load(x + i, n)) & 0x7fffffff); });
  return bit_cast<Vec>(reduce(highest, larger))[0];
}

}  // namespace hotshoe
