// A software model of what csrc/instructions.h writes in assembly, after the pseudocode in Intel's manual.

namespace hotshoe {

template <typename Sums>
HOTSHOE_INLINE void settle(Sums&) {}

inline Bits dot_bytes(Bits sums, Bits unsigned_bytes, Bits signed_bytes) {
  for (int shift = 0; shift < 32; shift += 8) {
    sums += (unsigned_bytes >> shift & 0xff) * bit_cast<Bits>(bit_cast<Ints>(signed_bytes << (24 - shift)) >> 24);
  }
  return sums;
}

inline Bits dot_shorts(Bits sums, Bits a, Bits b) {
  const auto high = [](Bits words) { return bit_cast<Bits>(bit_cast<Ints>(words) >> 16); };
  return sums + high(a) * high(b) + high(a << 16) * high(b << 16);
}

// The odd values go first, and each sum is rounded. Subnormal operands and results count as zero.
inline Vec dot_bfloat16s(Vec sums, Bits a, Bits b) {
  const auto flush = [](Bits bits) { return bit_cast<Vec>((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits); };
  sums = multiply_add(flush(a & 0xffff0000), flush(b & 0xffff0000), flush(bit_cast<Bits>(sums)));
  sums = multiply_add(flush(a << 16), flush(b << 16), flush(bit_cast<Bits>(sums)));
  return flush(bit_cast<Bits>(sums));
}

#if defined(HOTSHOE_AMX)
struct AmxState {
  bool is_configured;
  Bits registers[8][16];
};

// As the processor does, it stops a thread that has not configured its registers.
inline AmxState& amx_state(bool must_be_configured = true) {
  thread_local AmxState state = {};
  if (must_be_configured && !state.is_configured) __builtin_trap();
  return state;
}

inline void amx_configure(const AmxShapes& shapes) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(&shapes);
  for (int i = 0; i < 64; ++i) {
    const int expected = i == 0 ? 1 : i >= 16 && i < 32 && i % 2 == 0 ? 64 : i >= 48 && i < 56 ? 16 : 0;
    if (bytes[i] != expected) __builtin_trap();
  }
  amx_state(false) = {true, {}};
}

inline void amx_release() { amx_state().is_configured = false; }

template <int Register>
void amx_load(const void* rows, int64_t stride_bytes) {
  for (int row = 0; row < 16; ++row)
    amx_state().registers[Register][row] = read<Bits>(static_cast<const char*>(rows) + row * stride_bytes);
}

template <int Register>
void amx_store(void* rows, int64_t stride_bytes) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(static_cast<char*>(rows) + row * stride_bytes, &amx_state().registers[Register][row], 64);
}

// The even and the odd values have sums of their own, which are added last.
template <int Sums, int X, int Weights>
void amx_multiply() {
  auto& registers = amx_state().registers;
  for (int row = 0; row < 16; ++row) {
    Vec even = {}, odd = {};
    for (int pair = 0; pair < 16; ++pair) {
      const Bits x = Bits{} + registers[X][row][pair], weights = registers[Weights][pair];
      even = multiply_add(bit_cast<Vec>(x << 16), bit_cast<Vec>(weights << 16), even);
      odd = multiply_add(bit_cast<Vec>(x & 0xffff0000), bit_cast<Vec>(weights & 0xffff0000), odd);
    }
    registers[Sums][row] = bit_cast<Bits>(bit_cast<Vec>(registers[Sums][row]) + (even + odd));
  }
}
#endif

}  // namespace hotshoe
