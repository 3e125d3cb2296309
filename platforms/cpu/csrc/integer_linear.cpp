// Linear layers on integer dot products. Activations are rounded to 8 bits in groups of 32, as the weights were.
// A group's dot product is exact, and every output is one chain of multiply-adds over its groups, in order.

#include "integer_linear.h"

#include <algorithm>

#include "integer_simd.h"
#include "panels.h"
#include "tiles.h"

namespace hotshoe {
namespace {

constexpr int kGroup = 32, kQuads = kGroup / 4;
// Each row has integer and float sums, so a tile is half as high as a float one.
constexpr int kHeight = kTileRows / 2;
constexpr int64_t kBlockBytes = 256 << 10;
constexpr int64_t kPrefetchBytes = 4096, kCacheLine = 64;

// One group of one panel. A lane holds four consecutive inputs of one column. At 4 bits, columns i and
// i + kLanes share their bytes, the first in the low halves.
template <int Width>
struct WeightGroup {
  static constexpr int kVectors = Width / 4;

  uint8_t quads[kQuads][kVectors][kLanes][4];
  BFloat16 scales[kPanelColumns];  // in the order of `panel_slot`
};

struct RoundedGroup {
  Quad quads[kQuads];
  int32_t start;  // undoes kWeightBias
  float scale;
};

HOTSHOE_INLINE float peak_of(const float* x) {
  // Magnitudes order like their bits, with NaN above all, so that it reaches the scale.
  const auto larger = [](Bits a, Bits b) { return a > b ? a : b; };
  Bits highest = {};
  HOTSHOE_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) highest = larger(highest, read<Bits>(x + i) & 0x7fffffff);
  return bit_cast<Vec>(reduce(highest, larger))[0];
}

HOTSHOE_INLINE void round_group(const float* x, float factor, RoundedGroup& rounded) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  const Vec rounder = splat(0x1.8p23f);
  Bits total = {};
  HOTSHOE_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    const Bits whole = bit_cast<Bits>(load(x + i) * factor + rounder) - bit_cast<Bits>(rounder);
    const Narrow bytes = __builtin_convertvector(whole, Narrow);
    store_quads(rounded.quads + i / 4, &bytes);
    total += whole;
  }
  rounded.start = reduce(total, std::plus{})[0] * -kWeightBias;
}

// In two passes, since one group alone is a long chain of dependent steps.
void round_row(const float* x, int64_t groups, RoundedGroup* rounded, int64_t stride) {
  for (int64_t i = 0; i < groups; ++i) rounded[i * stride].scale = peak_of(x + i * kGroup);
  for (int64_t i = 0; i < groups; ++i) {
    const float peak = rounded[i * stride].scale;
    rounded[i * stride].scale = peak * (1.0f / 127);
    round_group(x + i * kGroup, 127 / std::max(peak, 0x1p-100f), rounded[i * stride]);
  }
}

template <int Width>
struct Tile {
  const RoundedGroup* x;  // [group][row]
  const WeightGroup<Width>* weights;
  int64_t groups;
  Bits levels;
  const float* bias;
  float* out;
  int64_t out_stride, columns;
  const char* upcoming;  // weights to fetch meanwhile
  int64_t fetch_bytes;   // how many with each group
};

template <int Height, int Width>
__attribute__((noinline)) void multiply(const Tile<Width>& tile) {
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
  const RoundedGroup* x = tile.x;
  const char* upcoming = tile.upcoming;
  const int64_t fetch_bytes = tile.fetch_bytes;
  for (const auto *group = tile.weights, *end = group + tile.groups; group != end; ++group, x += Height) {
    for (const char* stop = upcoming + fetch_bytes; upcoming < stop; upcoming += kCacheLine)
      __builtin_prefetch(upcoming);
    Ints dots[Height][2];
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) dots[row][0] = dots[row][1] = Ints{} + (kWeightBias ? x[row].start : 0);
    HOTSHOE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const Bits first = read<Bits>(group->quads[quad][0]), last = read<Bits>(group->quads[quad][Width / 8]);
      const Operand low = to_operand(Width == 8 ? add_weight_bias(first) : look_up_bytes(levels, first & 0x0f0f0f0f));
      const Operand high =
          to_operand(Width == 8 ? add_weight_bias(last) : look_up_bytes(levels, last >> 4 & 0x0f0f0f0f));
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row) {
        dots[row][0] = dot_add(low, x[row].quads[quad], dots[row][0]);
        dots[row][1] = dot_add(high, x[row].quads[quad], dots[row][1]);
      }
    }
    Vec scales[2];
    load_columns(group->scales, scales[0], scales[1]);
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

template <int Width>
void run(Context& context, const LinearArgs& args) {
  const PackedMatrix& matrix = args.matrix;
  const int64_t groups = matrix.inputs / kGroup, outputs = matrix.outputs,
                tile_rows = even_tile_rows(args.rows, kHeight);
  const int64_t row_bytes = groups * sizeof(RoundedGroup);
  auto* rounded = reinterpret_cast<RoundedGroup*>(context.scratch(args.rows * row_bytes / sizeof(float)));
  context.for_rows(args.rows, matrix.inputs * 2, [&](int64_t row) {
    const int64_t top = row - row % tile_rows, height = std::min(tile_rows, args.rows - top);
    round_row(args.x[row], groups, rounded + top * groups + row - top, height);
  });

  Bytes table = {};
  for (int i = 0; Width == 4 && i < 4 * kLanes; i += 16)
    std::memcpy(reinterpret_cast<char*>(&table) + i, matrix.levels, 16);
  const Bits levels = add_weight_bias(bit_cast<Bits>(table));
  const auto* weights = static_cast<const WeightGroup<Width>*>(matrix.panels);
  const int64_t block_rows = std::max<int64_t>(8 * kHeight, kBlockBytes / row_bytes);
  for_blocks(context, args, tile_rows, block_rows, [&](const Block& block) {
    // Tiles share the fetching of the next panel, so that memory is busy while the later ones compute.
    const int64_t tiles = divide_up(block.bottom - block.top, tile_rows), group_bytes = sizeof(*weights);
    const int64_t fetch_bytes = round_up(divide_up(group_bytes, tiles), kCacheLine);
    const int64_t lead = tiles == 1 ? kPrefetchBytes : groups * group_bytes;
    for (int64_t panel = block.first_panel; panel < block.end_panel; ++panel) {
      const int64_t column = panel * kPanelColumns;
      for (int64_t row = block.top, fetched = 0; row < block.bottom; row += tile_rows, fetched += fetch_bytes) {
        const Tile<Width> tile = {rounded + row * groups,
                                  weights + panel * groups,
                                  groups,
                                  levels,
                                  args.bias ? args.bias + column : nullptr,
                                  args.out + row * outputs + column,
                                  outputs,
                                  outputs - column,
                                  reinterpret_cast<const char*>(weights + panel * groups) + lead + fetched * groups,
                                  std::min(fetch_bytes, group_bytes - fetched)};
        with_tile_rows<kHeight>(std::min(tile_rows, block.bottom - row),
                                [&](auto height) { multiply<decltype(height)::value>(tile); });
      }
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

void integer_linear(Context& context, const LinearArgs& args) {
  args.matrix.storage == Storage::kIntegers8 ? run<8>(context, args) : run<4>(context, args);
}

void copy_integer_row(const PackedMatrix& matrix, int64_t id, float* out) {
  matrix.storage == Storage::kIntegers8 ? copy_row<8>(matrix, id, out) : copy_row<4>(matrix, id, out);
}

}  // namespace hotshoe
