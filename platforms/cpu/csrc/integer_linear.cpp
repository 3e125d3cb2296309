// Linear layers on integer dot products. Activations are rounded to 8 bits in groups of 32, as the weights were.
// A group's dot product is exact, and every output is one chain of multiply-adds over its groups, in order.

#include "integer_linear.h"

#include <algorithm>

#include "dot_steps.h"
#include "packed_simd.h"
#include "panels.h"
#include "tiles.h"

namespace hotshoe {
namespace {

constexpr int kGroup = 32, kQuads = kGroup / 4;
// Each row has integer and float sums, so a tile is lower than a float one.
constexpr int kHeight = kLanes == 8 ? 4 : kTileRows / 2;
// With this many tiles, it pays to decode a panel once for them all.
constexpr int64_t kTilesToDecode = 3;
// But not beside VNNI, whose products leave other ports free to decode.
#if defined(HOTSHOE_VNNI)
constexpr bool kDecodes = false;
#else
constexpr bool kDecodes = true;
#endif
constexpr int64_t kBlockBytes = 256 << 10;
constexpr int64_t kPrefetchBytes = 4096, kCacheLine = 64;

// How a group's dot products are made. Without an instruction for whole bytes, x86 has two ways.
enum class Method {
  kBytes,
  // Both sides are widened to 16 bits, the even inputs apart from the odd.
  kShorts,
  // For levels that span less than 64, with half the multiplications. A group's scale also keeps each two neighbouring
  // activations' total within 128, so four quads' products add up within 16 bits.
  kNarrowBytes,
};

// One group of one panel. A lane holds four consecutive inputs of one column. At 4 bits, columns i and
// i + kLanes share their bytes, the first in the low halves.
template <int Width>
struct WeightGroup {
  static constexpr int kVectors = Width / 4;

  uint8_t quads[kQuads][kVectors][kLanes][4];
  BFloat16 scales[kPanelColumns];  // in the order of `panel_slot`
};

template <Method M>
constexpr int kParts = M == Method::kShorts ? 2 : 1;

// A group as the dot products take it.
template <Method M>
struct DecodedGroup {
  Bits quads[kQuads][kParts<M>][2];
  Bits scales;
};

template <Method M, int Width>
HOTSHOE_INLINE Bits weights_of(const WeightGroup<Width>& group, int quad, int part, int half, Bits levels) {
  const Bits stored = read<Bits>(group.quads[quad][Width == 8 ? half : 0]);
  const Bits bytes = Width == 8 ? add_weight_bias(stored) : look_up_bytes(levels, stored >> 4 * half & 0x0f0f0f0f);
  if constexpr (M != Method::kShorts) return bytes;
  using Pairs = uint16_t __attribute__((vector_size(sizeof(Bits))));
  return part ? bit_cast<Bits>(bit_cast<Pairs>(bytes) >> 8) : bytes & 0x00ff00ff;
}

template <Method M>
HOTSHOE_INLINE Bits weights_of(const DecodedGroup<M>& group, int quad, int part, int half, Bits) {
  return group.quads[quad][part][half];
}

template <Method M, int Width>
void decode(const WeightGroup<Width>* weights, int64_t groups, Bits levels, DecodedGroup<M>* decoded) {
  for (const auto* end = weights + groups; weights != end; ++weights, ++decoded) {
    HOTSHOE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      Bits parts[2 * kParts<M>];  // all are read before any is stored, which might alias them
      HOTSHOE_UNROLL
      for (int i = 0; i < 2 * kParts<M>; ++i) parts[i] = weights_of<M>(*weights, quad, i / 2, i % 2, levels);
      HOTSHOE_UNROLL
      for (int i = 0; i < 2 * kParts<M>; ++i) decoded->quads[quad][i / 2][i % 2] = parts[i];
    }
    decoded->scales = read<Bits>(weights->scales);
  }
}

template <Method M>
struct RoundedGroup {
  CodeQuad quads[kParts<M> * kQuads];
  int32_t start;  // undoes the weights' bias
  float scale;
};

template <Method M>
HOTSHOE_INLINE float group_peak(const float* x) {
  if constexpr (M != Method::kNarrowBytes) return peak_of(x, kGroup);
  float values_and_pairs[2 * kGroup];
  HOTSHOE_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    const Vec values = load(x + i);
    store(values_and_pairs + i, values);
    store(values_and_pairs + kGroup + i, values + swap_lanes<1>(values, std::make_integer_sequence<int, kLanes>{}));
  }
  return peak_of(values_and_pairs, 2 * kGroup);
}

template <Method M>
HOTSHOE_INLINE void round_group(const float* x, float factor, int32_t weight_bias, RoundedGroup<M>& rounded) {
  const Vec rounder = splat(0x1.8p23f);
  Bits total = {};
  HOTSHOE_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    const Bits whole = bit_cast<Bits>(load(x + i) * factor + rounder) - bit_cast<Bits>(rounder);
    const NarrowBytes bytes = to_bytes(bit_cast<Ints>(whole));
    if constexpr (M == Method::kShorts) {
      using Pairs = int16_t __attribute__((vector_size(kLanes)));
      using UnsignedPairs = uint16_t __attribute__((vector_size(kLanes)));
      const Pairs even = bit_cast<Pairs>(bit_cast<UnsignedPairs>(bytes) << 8) >> 8, odd = bit_cast<Pairs>(bytes) >> 8;
      std::memcpy(rounded.quads + i / 4, &even, kLanes);
      std::memcpy(rounded.quads + kQuads + i / 4, &odd, kLanes);
    } else {
      store_code_quads(rounded.quads + i / 4, &bytes);
    }
    total += whole;
  }
  // What NaN leaves is cut short, or it could overflow the sums.
  rounded.start = static_cast<int16_t>(reduce(total, std::plus{})[0]) * -weight_bias;
}

// In two passes, since one group alone is a long chain of dependent steps.
template <Method M>
void round_row(const float* x, int64_t groups, int32_t weight_bias, RoundedGroup<M>* rounded, int64_t stride) {
  for (int64_t i = 0; i < groups; ++i) rounded[i * stride].scale = group_peak<M>(x + i * kGroup);
  for (int64_t i = 0; i < groups; ++i) {
    const float peak = rounded[i * stride].scale;
    rounded[i * stride].scale = peak * (1.0f / 127);
    round_group(x + i * kGroup, 127 / std::max(peak, 0x1p-100f), weight_bias, rounded[i * stride]);
  }
}

template <Method M>
struct Tile {
  const RoundedGroup<M>* x;  // [group][row]
  int64_t groups;
  Bits levels;
  const float* bias;
  float* out;
  int64_t out_stride, columns;
  const char* upcoming;  // weights to fetch meanwhile
  int64_t fetch_bytes;   // how many with each group
};

#if defined(__ARM_FEATURE_MATMUL_INT8)
// One instruction multiplies eight inputs of two rows by two columns.
template <Method M, int Height, typename Group>
HOTSHOE_INLINE void dot_row_pairs(const Group& group, Bits levels, const RoundedGroup<M>* x, Ints (&dots)[Height][2]) {
  HOTSHOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    int32x4_t squares[Height / 2][2] = {};
    HOTSHOE_UNROLL
    for (int quad = 0; quad < kQuads; quad += 2) {
      const uint32x4x2_t columns =
          vzipq_u32(weights_of<M>(group, quad, 0, half, levels), weights_of<M>(group, quad + 1, 0, half, levels));
      HOTSHOE_UNROLL
      for (int pair = 0; pair < Height / 2; ++pair) {
        const int8x16_t rows =
            vcombine_s8(read<int8x8_t>(x[2 * pair].quads + quad), read<int8x8_t>(x[2 * pair + 1].quads + quad));
        squares[pair][0] = vmmlaq_s32(squares[pair][0], rows, vreinterpretq_s8_u32(columns.val[0]));
        squares[pair][1] = vmmlaq_s32(squares[pair][1], rows, vreinterpretq_s8_u32(columns.val[1]));
      }
    }
    HOTSHOE_UNROLL
    for (int pair = 0; pair < Height / 2; ++pair) {
      dots[2 * pair][half] = vcombine_s32(vget_low_s32(squares[pair][0]), vget_low_s32(squares[pair][1]));
      dots[2 * pair + 1][half] = vcombine_s32(vget_high_s32(squares[pair][0]), vget_high_s32(squares[pair][1]));
    }
  }
}
#endif

// The even inputs and then the odd, in 16 bits.
#if defined(__AVX2__) && !defined(HOTSHOE_VNNI)
template <int Height, typename Group>
HOTSHOE_INLINE void dot_group(const Group& group, Bits levels, const RoundedGroup<Method::kShorts>* x,
                              Ints (&dots)[Height][2]) {
  Bits sums[Height][2];
  HOTSHOE_UNROLL
  for (int row = 0; row < Height; ++row) sums[row][0] = sums[row][1] = Bits{} + x[row].start;
  HOTSHOE_UNROLL
  for (int step = 0; step < 2 * kQuads; ++step) {
    const int quad = step / 2, part = step % 2;
    const Bits low = weights_of<Method::kShorts>(group, quad, part, 0, levels),
               high = weights_of<Method::kShorts>(group, quad, part, 1, levels);
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) {
      const auto* word = reinterpret_cast<const float*>(x[row].quads + part * kQuads + quad);
      sums[row][0] = Int16Step::add(sums[row][0], low, word);
      sums[row][1] = Int16Step::add(sums[row][1], high, word);
    }
  }
  HOTSHOE_UNROLL
  for (int i = 0; i < 2 * Height; ++i) dots[i / 2][i % 2] = bit_cast<Ints>(sums[i / 2][i % 2]);
}
#endif

// Bytes, in chains that are as long as their sums allow.
template <Method M, int Height, typename Group>
HOTSHOE_INLINE void dot_group(const Group& group, Bits levels, const RoundedGroup<M>* x, Ints (&dots)[Height][2]) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  if constexpr (Height % 2 == 0) return dot_row_pairs(group, levels, x, dots);
#endif
  constexpr int kChainQuads = M == Method::kBytes ? kQuads : 4;
  Chain chains[Height][2];
  HOTSHOE_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    const Codes codes[2] = {to_codes(weights_of<M>(group, quad, 0, 0, levels)),
                            to_codes(weights_of<M>(group, quad, 0, 1, levels))};
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) {
      const Ints start = Ints{} + (kWeightBias ? x[row].start : 0);
      HOTSHOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        Chain& chain = chains[row][half];
        if (quad % kChainQuads == 0) chain = M == Method::kBytes ? bit_cast<Chain>(start) : Chain{};
        chain = chain_add(codes[half], x[row].quads[quad], chain);
        settle(chain);
        if ((quad + 1) % kChainQuads) continue;
        if (quad < kChainQuads) dots[row][half] = M == Method::kBytes ? Ints{} : start;
        dots[row][half] += chain_times(chain, to_factor(Ints{} + 1));
        settle(dots[row][half]);
      }
    }
  }
}

template <int Height, Method M, typename Group>
__attribute__((noinline)) void multiply(const Tile<M>& tile, const Group* weights) {
  const int64_t columns = tile.columns;
  const Bits levels = tile.levels;
  Vec sums[Height][2];
  HOTSHOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int64_t left = columns - half * kLanes;
    const Vec bias = tile.bias && left > 0 ? load(tile.bias + half * kLanes, left) : Vec{};
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) sums[row][half] = bias;
  }
  const RoundedGroup<M>* x = tile.x;
  const char* upcoming = tile.upcoming;
  const int64_t fetch_bytes = tile.fetch_bytes;
  for (const auto *group = weights, *end = group + tile.groups; group != end; ++group, x += Height) {
    for (const char* stop = upcoming + fetch_bytes; upcoming < stop; upcoming += kCacheLine)
      __builtin_prefetch(upcoming);
    Ints dots[Height][2];
    dot_group(*group, levels, x, dots);
    Vec scales[2];
    load_columns(reinterpret_cast<const BFloat16*>(&group->scales), scales[0], scales[1]);
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) {
      HOTSHOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Vec dot = __builtin_convertvector(dots[row][half], Vec);
        sums[row][half] = multiply_add(dot, scales[half] * x[row].scale, sums[row][half]);
      }
    }
  }
  float* const out = tile.out;
  const int64_t out_stride = tile.out_stride;
  HOTSHOE_UNROLL
  for (int row = 0; row < Height; ++row) {
    store(out + row * out_stride, sums[row][0], columns);
    if (columns > kLanes) store(out + row * out_stride + kLanes, sums[row][1], columns - kLanes);
  }
}

// `weight_bias` is added to every weight, for instructions that take them unsigned.
template <int Width, Method M>
void run(Context& context, const LinearArgs& args, int32_t weight_bias) {
  const PackedMatrix& matrix = args.matrix;
  const int64_t groups = matrix.inputs / kGroup, outputs = matrix.outputs,
                tile_rows = even_tile_rows(args.rows, kHeight);
  const int64_t row_bytes = groups * sizeof(RoundedGroup<M>);
  const int64_t decoded_bytes = kDecodes * context.threads() * groups * sizeof(DecodedGroup<M>);
  float* scratch = context.scratch((decoded_bytes + args.rows * row_bytes) / sizeof(float));
  auto* rounded = reinterpret_cast<RoundedGroup<M>*>(scratch + decoded_bytes / sizeof(float));
  context.for_rows(args.rows, matrix.inputs * 2, [&](int64_t row) {
    const int64_t top = row - row % tile_rows, height = std::min(tile_rows, args.rows - top);
    round_row(args.take_row(row), groups, weight_bias, rounded + top * groups + row - top, height);
  });

  Bytes table = {};
  for (int i = 0; Width == 4 && i < 4 * kLanes; i += 16)
    std::memcpy(reinterpret_cast<char*>(&table) + i, matrix.levels, 16);
  const Bits levels = bit_cast<Bits>(table + static_cast<uint8_t>(weight_bias));
  const auto* weights = static_cast<const WeightGroup<Width>*>(matrix.panels);
  const int64_t block_rows = std::max<int64_t>(8 * kHeight, kBlockBytes / row_bytes);
  for_blocks(context, args, tile_rows, block_rows, [&](const Block& block) {
    // Tiles share the fetching of the next panel, so that memory is busy while the later ones compute.
    const int64_t tiles = divide_up(block.bottom - block.top, tile_rows), group_bytes = sizeof(*weights);
    const int64_t fetch_bytes = round_up(divide_up(group_bytes, tiles), kCacheLine);
    const int64_t lead = tiles == 1 ? kPrefetchBytes : groups * group_bytes;
    const bool decodes = kDecodes && tiles >= kTilesToDecode && (Width == 4 || kWeightBias);
    DecodedGroup<M>* decoded = reinterpret_cast<DecodedGroup<M>*>(scratch) + block.thread * groups;
    for (int64_t panel = block.first_panel; panel < block.end_panel; ++panel) {
      if (decodes) decode(weights + panel * groups, groups, levels, decoded);
      const int64_t column = panel * kPanelColumns;
      for (int64_t row = block.top, fetched = 0; row < block.bottom; row += tile_rows, fetched += fetch_bytes) {
        const Tile<M> tile = {rounded + row * groups,
                              groups,
                              levels,
                              args.bias ? args.bias + column : nullptr,
                              args.out + row * outputs + column,
                              outputs,
                              outputs - column,
                              reinterpret_cast<const char*>(weights + panel * groups) + lead + fetched * groups,
                              std::min(fetch_bytes, group_bytes - fetched)};
        with_tile_rows<kHeight>(std::min(tile_rows, block.bottom - row), [&](auto height) {
          if (decodes) return multiply<decltype(height)::value>(tile, decoded);
          multiply<decltype(height)::value>(tile, weights + panel * groups);
        });
      }
    }
  });
}

// Four inputs of one column, a byte each.
template <int Width>
HOTSHOE_INLINE uint32_t read_quad(const uint8_t* codes, int quad) {
  if constexpr (Width == 8) return read<uint32_t>(codes + 4 * quad);
  const uint32_t pairs = codes[2 * quad] | codes[2 * quad + 1] << 16;
  return (pairs | pairs << 4) & 0x0f0f0f0f;
}

template <int Width>
void pack_groups(Context& context, const PackArgs& args) {
  const int64_t outputs = args.matrix.outputs, groups = args.matrix.inputs / kGroup;
  context.for_rows(divide_up(outputs, kPanelColumns), args.matrix.inputs * kPanelColumns, [&](int64_t panel) {
    const int64_t columns = std::min<int64_t>(kPanelColumns, outputs - panel * kPanelColumns);
    for (int64_t group = 0; group < groups; ++group) {
      WeightGroup<Width> packed = {};
      for (int column = 0; column < columns; ++column) {
        const int64_t index = (panel * kPanelColumns + column) * groups + group, half = column / kLanes;
        const auto* codes = static_cast<const uint8_t*>(args.weight) + index * kGroup * Width / 8;
        HOTSHOE_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          uint8_t* place = packed.quads[quad][Width == 8 ? half : 0][column % kLanes];
          const uint32_t word = read<uint32_t>(place) | read_quad<Width>(codes, quad) << (Width == 8 ? 0 : 4 * half);
          std::memcpy(place, &word, sizeof(word));
        }
        packed.scales[panel_slot<BFloat16>(column)] = BFloat16(bit_cast<uint32_t>(args.scales[index]) >> 16);
      }
      static_cast<WeightGroup<Width>*>(args.matrix.panels)[panel * groups + group] = packed;
    }
  });
}

template <int Width>
void copy_row(const PackedMatrix& matrix, int64_t id, float* out) {
  const int64_t groups = matrix.inputs / kGroup, column = id % kPanelColumns, half = column / kLanes;
  const auto* group = static_cast<const WeightGroup<Width>*>(matrix.panels) + id / kPanelColumns * groups;
  for (const auto* end = group + groups; group != end; ++group) {
    const float scale = bit_cast<float>(static_cast<uint32_t>(group->scales[panel_slot<BFloat16>(column)]) << 16);
    for (int i = 0; i < kGroup; ++i) {
      const uint8_t byte = group->quads[i / 4][Width == 8 ? half : 0][column % kLanes][i % 4];
      *out++ = scale * (Width == 8 ? static_cast<int8_t>(byte)
                                   : static_cast<const int8_t*>(matrix.levels)[byte >> 4 * half & 15]);
    }
  }
}

}  // namespace

void pack_integers(Context& context, const PackArgs& args) {
  args.matrix.storage == Storage::kIntegers8 ? pack_groups<8>(context, args) : pack_groups<4>(context, args);
}

void integer_linear(Context& context, const LinearArgs& args) {
  constexpr Method kForAny = kMultipliesWholeBytes ? Method::kBytes : Method::kShorts;
  if (args.matrix.storage == Storage::kIntegers8) return run<8, kForAny>(context, args, kWeightBias);
#if defined(__AVX2__) && !defined(HOTSHOE_VNNI)
  const auto* levels = static_cast<const int8_t*>(args.matrix.levels);
  const auto [lowest, highest] = std::minmax_element(levels, levels + 16);
  if (*highest - *lowest < 64) return run<4, Method::kNarrowBytes>(context, args, -*lowest);
#endif
  run<4, kForAny>(context, args, kWeightBias);
}

void copy_integer_row(const PackedMatrix& matrix, int64_t id, float* out) {
  matrix.storage == Storage::kIntegers8 ? copy_row<8>(matrix, id, out) : copy_row<4>(matrix, id, out);
}

}  // namespace hotshoe
