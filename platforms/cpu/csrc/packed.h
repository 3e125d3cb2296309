// The panels of a `PackedWeight`: codes of 2 to 8 bits, with scales on one or two levels and perhaps offsets.
//
// A panel is a sequence of blocks, and a block holds, each with the panel's columns innermost:
//   the codes, as 32-bit words [runs][bits], where a run is 32 inputs in the weight's own bit planes;
//   the groups' scales and then their offsets, as bytes [groups], if there are two levels;
//   the block's scale and then its offset, in 16 bits.
// A word thus gives a lane four consecutive inputs of one column with a shift and a mask.

#pragma once

#include <stdexcept>

#include "calls.h"
#include "packed_simd.h"

namespace hotshoe {

constexpr int kRun = 32, kRunQuads = kRun / 4, kLargestBlock = 256;

// What `PackedMatrix::levels` points to. hotshoe_cpu/_packed.py writes it.
struct PackedFormat {
  int32_t scheme;  // an index into the list in `with_scheme`
  int32_t zero, block_size, has_offsets, has_bfloat16_scales;
  uint8_t table[16];  // each level plus `zero`
};

// How large the levels are, which decides how many products can be added up in 16 bits.
enum class Range { kUnsigned15, kWithin16, kWithin32, kWholeByte };

// What a product needs to know at compile time.
template <Range LevelRange, int Group, bool TwoLevels>
struct Arithmetic {
  static constexpr Range kRange = LevelRange;
  static constexpr int kGroup = Group, kRunGroups = kRun / Group;
  static constexpr bool kTwoLevels = TwoLevels;
  static constexpr int kChainQuads = Group == 16 || LevelRange == Range::kWithin32 ? 4 : 8;
  // Without an instruction for whole bytes, they are multiplied as two digits of 4 bits.
  static constexpr int kDigits = LevelRange == Range::kWholeByte && !kMultipliesWholeBytes ? 2 : 1;
};

template <int BitCount, bool Tabled, Range LevelRange, int Group, bool TwoLevels>
struct Scheme {
  static constexpr int kBits = BitCount;
  static constexpr bool kTabled = Tabled;
  using Math = Arithmetic<LevelRange, Group, TwoLevels>;
};

// Calls body(scheme). The list is the one in hotshoe_cpu/_packed.py.
template <typename Body>
void with_scheme(const PackedFormat& format, const Body& body) {
  switch (format.scheme) {
    case 0: return body(Scheme<4, false, Range::kWithin16, 32, false>{});
    case 1: return body(Scheme<5, false, Range::kWithin16, 32, false>{});
    case 2: return body(Scheme<5, false, Range::kWithin32, 32, false>{});
    case 3: return body(Scheme<8, false, Range::kWholeByte, 32, false>{});
    case 4: return body(Scheme<4, true, Range::kWithin16, 32, false>{});
    case 5: return body(Scheme<4, true, Range::kWholeByte, 32, false>{});
    case 6: return body(Scheme<2, false, Range::kWithin32, 16, true>{});
    case 7: return body(Scheme<3, false, Range::kWithin32, 16, true>{});
    case 8: return body(Scheme<4, false, Range::kUnsigned15, 32, true>{});
    case 9: return body(Scheme<5, false, Range::kWithin32, 32, true>{});
    case 10: return body(Scheme<6, false, Range::kWithin32, 16, true>{});
    case 11: return body(Scheme<4, true, Range::kWholeByte, 32, true>{});
    default: throw std::invalid_argument("unknown scheme of packed weights");
  }
}

inline const PackedFormat& format_of(const PackedMatrix& matrix) {
  return *static_cast<const PackedFormat*>(matrix.levels);
}

// A place in a panel's blocks. `half` is 0 for the first kLanes columns, and 1 for the others.
template <typename S>
class PackedBlock {
 public:
  using Math = typename S::Math;

  PackedBlock(const PackedMatrix& matrix, int64_t panel, int64_t block) {
    const PackedFormat& format = format_of(matrix);
    const int64_t kinds = format.has_offsets ? 2 : 1;
    const int64_t group_bytes = Math::kTwoLevels ? format.block_size / Math::kGroup * kPanelColumns : 0;
    group_scales_ = format.block_size / 8 * S::kBits * kPanelColumns;
    group_offsets_ = group_scales_ + group_bytes;
    scales_ = group_scales_ + kinds * group_bytes;
    bytes_ = scales_ + kinds * 2 * kPanelColumns;
    is_bfloat16_ = format.has_bfloat16_scales;
    data_ = static_cast<const uint8_t*>(matrix.panels) + (panel * (matrix.inputs / format.block_size) + block) * bytes_;
    Bytes table = {};
    for (int i = 0; S::kTabled && i < 4 * kLanes; i += 16) {
      std::memcpy(reinterpret_cast<char*>(&table) + i, format.table, 16);
    }
    table_ = bit_cast<Bits>(table);
  }

  const uint8_t* data() const { return data_; }
  int64_t bytes() const { return bytes_; }
  HOTSHOE_INLINE void advance() { data_ += bytes_; }

  // Four bytes to a lane, each a level plus the zero point.
  HOTSHOE_INLINE Bits raised_levels(int64_t run, int quad, int half) const {
    constexpr int kLow = S::kBits == 8 ? 8 : S::kBits >= 4 ? 4 : 2, kHigh = S::kBits - kLow;
    const uint8_t* words = data_ + (run * S::kBits * 2 + half) * sizeof(Bits);
    Bits codes = plane<kLow, 0>(words, quad);
    if constexpr (kHigh > 0) codes |= plane<kHigh, kLow>(words + kLow * 2 * sizeof(Bits), quad);
    return S::kTabled ? look_up_bytes(table_, codes) : codes;
  }

  HOTSHOE_INLINE Bits codes(int64_t run, int digit, int quad, int half) const {
    const Bits levels = raised_levels(run, quad, half);
    if constexpr (Math::kDigits == 2) return levels >> (digit ? 0 : 4) & 0x0f0f0f0f;
    return Math::kRange == Range::kWholeByte ? add_weight_bias(levels ^ 0x80808080) : levels;
  }

  HOTSHOE_INLINE Ints group_scale(int64_t run, int group, int half) const {
    return per_group(group_scales_, run, group, half);
  }
  HOTSHOE_INLINE Bits factor(int64_t run, int group, int half) const {
    return to_factor(group_scale(run, group, half));
  }
  HOTSHOE_INLINE Vec scale(int half) const { return per_block(scales_, half); }

  HOTSHOE_INLINE Vec offset(int64_t run, int group, int half) const {
    const Vec offset = per_block(scales_ + 2 * kPanelColumns, half);
    return Math::kTwoLevels ? offset * __builtin_convertvector(per_group(group_offsets_, run, group, half), Vec)
                            : offset;
  }

 private:
  // A quad's bits from a plane that is `Width` wide, moved to their place in the code.
  template <int Width, int Place>
  HOTSHOE_INLINE static Bits plane(const uint8_t* words, int quad) {
    const Bits word = read<Bits>(words + quad % Width * 2 * sizeof(Bits));
    const int shift = quad / Width * Width - Place;
    return (shift >= 0 ? word >> shift : word << -shift) & (((1u << Width) - 1) << Place) * 0x01010101u;
  }

  HOTSHOE_INLINE Ints per_group(int64_t start, int64_t run, int group, int half) const {
    if constexpr (!Math::kTwoLevels) return Ints{} + 1;
    return load_signed(data_ + start + (run * Math::kRunGroups + group) * kPanelColumns + half * kLanes);
  }

  HOTSHOE_INLINE Vec per_block(int64_t start, int half) const {
    const Halves stored = read<Halves>(data_ + start + half * sizeof(Halves));
    return is_bfloat16_ ? bit_cast<Vec>(__builtin_convertvector(stored, Bits) << 16) : widen(stored);
  }

  Bits table_;
  const uint8_t* data_;
  int64_t group_scales_, group_offsets_, scales_, bytes_;
  bool is_bfloat16_;
};

void packed_linear(Context&, const LinearArgs&);

// As `widen_panel`, for whole runs.
void widen_packed_panel(const PackedMatrix&, int64_t panel, int64_t first, int64_t count, float* out);

}  // namespace hotshoe
