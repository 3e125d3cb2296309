// Instructions that are written in assembly, so that they need no build of their own, or because GCC 12 copies the sums
// to another register and back around their intrinsics. The tests put a software model in their place.

#pragma once

#include "simd.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HOTSHOE_VNNI
#endif

namespace hotshoe {

// What `ldtilecfg` reads: eight AMX registers of 16 rows of 64 bytes.
struct alignas(64) AmxShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

}  // namespace hotshoe

#if defined(HOTSHOE_INSTRUCTION_MODEL)
#include HOTSHOE_INSTRUCTION_MODEL
#else

namespace hotshoe {

// Keeps the compiler from regrouping a whole chain of sums, and running out of registers.
template <typename Sums>
HOTSHOE_INLINE void settle([[maybe_unused]] Sums& sums) {
#if defined(__AVX2__) && !defined(HOTSHOE_VNNI)
  asm("" : "+v"(sums));
#endif
}

#if defined(HOTSHOE_VNNI)
#if defined(__AVX512VNNI__)
#define HOTSHOE_ENCODING
#else
#define HOTSHOE_ENCODING "%{vex%} "  // the assembler would choose AVX-512's
#endif

// Adds to each lane the products of four unsigned and four signed bytes.
HOTSHOE_INLINE Bits dot_bytes(Bits sums, Bits unsigned_bytes, Bits signed_bytes) {
  asm(HOTSHOE_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

// Adds to each lane two products of signed 16-bit integers.
HOTSHOE_INLINE Bits dot_shorts(Bits sums, Bits a, Bits b) {
  asm(HOTSHOE_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#endif

#if defined(HOTSHOE_BFLOAT16)
// Adds to each lane two products of bfloat16s.
HOTSHOE_INLINE Vec dot_bfloat16s(Vec sums, Bits a, Bits b) {
#if defined(__aarch64__)
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
#else
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#endif
  return sums;
}
#endif

#if defined(HOTSHOE_AMX)
HOTSHOE_INLINE void amx_configure(const AmxShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
HOTSHOE_INLINE void amx_release() { asm volatile("tilerelease"); }

template <int Register>
HOTSHOE_INLINE void amx_load(const void* rows, int64_t stride_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride_bytes), "i"(Register) : "memory");
}

template <int Register>
HOTSHOE_INLINE void amx_store(void* rows, int64_t stride_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride_bytes), "i"(Register) : "memory");
}

// Sums[row][column] += X[row][pair] . Weights[pair][column], over 16 pairs of bfloat16s.
template <int Sums, int X, int Weights>
HOTSHOE_INLINE void amx_multiply() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(Weights));
}
#endif

}  // namespace hotshoe

#endif
