// Linear layers on packed weights and integer dot products. Activations are rounded to 8 bits with one scale for each
// of the weight's blocks. A block's dot product is exact, and every output is one chain of multiply-adds over its
// blocks and their offsets, in order.
//
// One row is multiplied straight from the panels. More rows share the unpacking, a cacheful of inputs at a time.

#include <algorithm>

#include "packed.h"
#include "tiles.h"

namespace hotshoe {
namespace {

constexpr int kHeight = kLanes == 16 ? 6 : 4;
constexpr int64_t kBlockRows = 128;
constexpr int64_t kUnpackedCodes = 16 << 10;  // these stay in the first-level cache
constexpr int64_t kPrefetchBytes = 4096, kCacheLine = 64;

// 32 activations of one row.
struct RoundedRun {
  CodeQuad quads[kRunQuads];
  uint32_t starts[2];  // for each chain
  float sums[2];       // for each group, to multiply its offset
  float scale;         // the block's
};

struct Rounding {
  int64_t block_size, chain_quads, group_size;
  int32_t zero;
};

HOTSHOE_INLINE void round_run(const float* x, float peak, const Rounding& rounding, RoundedRun& rounded) {
  const Vec rounder = splat(0x1.8p23f);
  const float factor = 127 / std::max(peak, 0x1p-100f);
  FourInts whole[kRunQuads];
  HOTSHOE_UNROLL
  for (int i = 0; i < kRun; i += kLanes) {
    // The last step changes only what NaN leaves, which could overflow the sums.
    const Ints values = bit_cast<Ints>(bit_cast<Bits>(load(x + i) * factor + rounder) << 24) >> 24;
    const NarrowBytes bytes = to_bytes(values);
    store_code_quads(rounded.quads + i / 4, &bytes);
    std::memcpy(whole + i / 4, &values, sizeof(values));
  }
  const FourInts early = whole[0] + whole[1] + whole[2] + whole[3], late = whole[4] + whole[5] + whole[6] + whole[7];
  const auto total = [](FourInts sums) { return static_cast<float>(sums[0] + sums[1] + sums[2] + sums[3]); };
  rounded.scale = peak * (1.0f / 127);
  rounded.starts[0] = chain_start(rounding.chain_quads == kRunQuads ? early + late : early, rounding.zero);
  rounded.starts[1] = chain_start(late, rounding.zero);
  rounded.sums[0] = total(rounding.group_size == kRun ? early + late : early) * rounded.scale;
  rounded.sums[1] = total(late) * rounded.scale;
}

// Returns the rows as [tile][run][row of the tile].
const RoundedRun* round_rows(Context& context, const LinearArgs& args, int64_t tile_rows, const Rounding& rounding) {
  const int64_t inputs = args.matrix.inputs, runs = inputs / kRun;
  auto* all = reinterpret_cast<RoundedRun*>(context.scratch(args.rows * runs * sizeof(RoundedRun) / sizeof(float)));
  context.for_rows(args.rows, inputs * 2, [&](int64_t row) {
    const int64_t top = row - row % tile_rows, height = std::min(tile_rows, args.rows - top);
    RoundedRun* rounded = all + top * runs + row - top;
    for (const float *x = args.take_row(row), *end = x + inputs; x != end;) {
      const float peak = peak_of(x, rounding.block_size);
      for (const float* stop = x + rounding.block_size; x != stop; x += kRun, rounded += height) {
        round_run(x, peak, rounding, *rounded);
      }
    }
  });
  return all;
}

// Blocks with a byte for each code and a vector for each scale. It reads like a `PackedBlock`.
template <typename M>
class UnpackedBlock {
 public:
  using Math = M;
  struct Run {
    Bits codes[Math::kDigits][kRunQuads][2];
    Bits factors[Math::kRunGroups][2];
    Vec offsets[Math::kRunGroups][2];
    Vec scales[2];  // only in a block's first run
  };
  static constexpr int64_t kMostRuns = std::max<int64_t>(kLargestBlock / kRun, kUnpackedCodes / sizeof(Run::codes));

  UnpackedBlock(const Run* runs, int64_t block_runs) : runs_(runs), block_runs_(block_runs) {}

  HOTSHOE_INLINE void advance() { runs_ += block_runs_; }
  HOTSHOE_INLINE Bits codes(int64_t run, int digit, int quad, int half) const {
    return runs_[run].codes[digit][quad][half];
  }
  HOTSHOE_INLINE Bits factor(int64_t run, int group, int half) const {
    return Math::kTwoLevels ? runs_[run].factors[group][half] : to_factor(Ints{} + 1);
  }
  HOTSHOE_INLINE Vec offset(int64_t run, int group, int half) const { return runs_[run].offsets[group][half]; }
  HOTSHOE_INLINE Vec scale(int half) const { return runs_->scales[half]; }

 private:
  const Run* runs_;
  int64_t block_runs_;
};

template <typename S>
__attribute__((noinline)) void unpack(PackedBlock<S> block, int64_t blocks, int64_t block_runs, bool has_offsets,
                                      typename UnpackedBlock<typename S::Math>::Run* out) {
  using Math = typename S::Math;
  for (; blocks > 0; --blocks, block.advance()) {
    for (int half = 0; half < 2; ++half) out->scales[half] = block.scale(half);
    for (int64_t run = 0; run < block_runs; ++run, ++out) {
      for (int half = 0; half < 2; ++half) {
        Bits codes[Math::kDigits * kRunQuads];  // all are read before any is stored, which might alias them
        HOTSHOE_UNROLL
        for (int i = 0; i < Math::kDigits * kRunQuads; ++i)
          codes[i] = block.codes(run, i / kRunQuads, i % kRunQuads, half);
        HOTSHOE_UNROLL
        for (int i = 0; i < Math::kDigits * kRunQuads; ++i) out->codes[i / kRunQuads][i % kRunQuads][half] = codes[i];
        for (int group = 0; group < Math::kRunGroups; ++group) {
          if (Math::kTwoLevels) out->factors[group][half] = block.factor(run, group, half);
          if (has_offsets) out->offsets[group][half] = block.offset(run, group, half);
        }
      }
    }
  }
}

struct Tile {
  const RoundedRun* x;  // [run][row]
  int64_t blocks, block_runs;
  bool has_offsets;
  float* sums;              // [row][kPanelColumns]: the chains so far, which the tile continues
  const uint8_t* upcoming;  // weights to fetch meanwhile
  int64_t fetch_bytes;      // how many with each run
};

// Adds one run's dot products, each times its group's scale, to `dots`.
template <int Height, typename Weights>
HOTSHOE_INLINE void multiply_run(const Weights& weights, int64_t run, const RoundedRun* x, Ints (&dots)[Height][2]) {
  using Math = typename Weights::Math;
  constexpr int kChains = kRunQuads / Math::kChainQuads;
  HOTSHOE_UNROLL
  for (int pass = 0; pass < kChains * Math::kDigits; ++pass) {
    const int chain = pass % kChains, digit = pass / kChains, first = chain * Math::kChainQuads;
    const bool has_zero = Math::kRange != Range::kUnsigned15 && digit == 0;
    Chain chains[Height][2];
    HOTSHOE_UNROLL
    for (int quad = first; quad < first + Math::kChainQuads; ++quad) {
      const Codes low = to_codes(weights.codes(run, digit, quad, 0)),
                  high = to_codes(weights.codes(run, digit, quad, 1));
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row) {
        if (quad == first)
          chains[row][0] = chains[row][1] = bit_cast<Chain>(Bits{} + (has_zero ? x[row].starts[chain] : 0));
        chains[row][0] = chain_add(low, x[row].quads[quad], chains[row][0]);
        chains[row][1] = chain_add(high, x[row].quads[quad], chains[row][1]);
        settle(chains[row][0]);
        settle(chains[row][1]);
      }
    }
    HOTSHOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      Bits factor = weights.factor(run, first * 4 / Math::kGroup, half);
      if (Math::kDigits == 2 && digit == 0) factor = factor << 4 & 0xfff0fff0;
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row) dots[row][half] += chain_times(chains[row][half], factor);
    }
  }
}

template <int Height, typename Weights>
__attribute__((noinline)) void multiply(const Tile& tile, Weights weights) {
  using Math = typename Weights::Math;
  const int64_t block_runs = Math::kTwoLevels ? tile.block_runs : 1, fetch_bytes = tile.fetch_bytes;
  const bool has_offsets = tile.has_offsets;
  const uint8_t* upcoming = tile.upcoming;
  float* const sums = tile.sums;
  const RoundedRun* x = tile.x;
  for (int64_t left = tile.blocks; left > 0; --left, weights.advance(), x += block_runs * Height) {
    Ints dots[Height][2] = {};
    for (int64_t run = 0; run < block_runs; ++run) {
      for (int64_t byte = 0; byte < fetch_bytes; byte += kCacheLine) __builtin_prefetch(upcoming + byte);
      upcoming += fetch_bytes;
      multiply_run(weights, run, x + run * Height, dots);
    }
    Vec totals[Height][2];
    HOTSHOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Vec scale = weights.scale(half);
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row) {
        const Vec so_far = load(sums + row * kPanelColumns + half * kLanes);
        totals[row][half] = multiply_add(__builtin_convertvector(dots[row][half], Vec), scale * x[row].scale, so_far);
      }
    }
    for (int64_t run = 0; has_offsets && run < block_runs; ++run) {
      HOTSHOE_UNROLL
      for (int group = 0; group < Math::kRunGroups; ++group) {
        const Vec low = weights.offset(run, group, 0), high = weights.offset(run, group, 1);
        HOTSHOE_UNROLL
        for (int row = 0; row < Height; ++row) {
          const Vec sum = splat(x[run * Height + row].sums[group]);
          totals[row][0] = multiply_add(low, sum, totals[row][0]);
          totals[row][1] = multiply_add(high, sum, totals[row][1]);
        }
      }
    }
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) {
      store(sums + row * kPanelColumns, totals[row][0]);
      store(sums + row * kPanelColumns + kLanes, totals[row][1]);
    }
  }
}

// Calls body(panel, sums) for a block's panels. `sums` has the bias for each row, and what is left there is the result.
template <typename Body>
HOTSHOE_INLINE void for_panels(const LinearArgs& args, const Block& block, const Body& body) {
  alignas(64) float sums[(kBlockRows + kHeight) * kPanelColumns];
  const int64_t outputs = args.matrix.outputs, rows = block.bottom - block.top;
  for (int64_t panel = block.first_panel; panel < block.end_panel; ++panel) {
    const int64_t column = panel * kPanelColumns, columns = std::min<int64_t>(kPanelColumns, outputs - column);
    for (int64_t i = 0; i < kPanelColumns; i += kLanes) {
      const Vec bias = args.bias && i < columns ? load(args.bias + column + i, columns - i) : Vec{};
      for (int64_t row = 0; row < rows; ++row) store(sums + row * kPanelColumns + i, bias);
    }
    body(panel, sums);
    for (int64_t row = 0; row < rows; ++row) {
      float* out = args.out + (block.top + row) * outputs + column;
      for (int64_t i = 0; i < columns; i += kLanes) store(out + i, load(sums + row * kPanelColumns + i), columns - i);
    }
  }
}

template <typename S>
void multiply_block(const LinearArgs& args, const RoundedRun* rounded, int64_t tile_rows, const Block& block) {
  using Unpacked = UnpackedBlock<typename S::Math>;
  const PackedFormat& format = format_of(args.matrix);
  const bool has_offsets = format.has_offsets;
  const int64_t runs = args.matrix.inputs / kRun, block_runs = format.block_size / kRun, blocks = runs / block_runs;
  const int64_t at_once = Unpacked::kMostRuns / block_runs, tiles = divide_up(block.bottom - block.top, tile_rows);
  typename Unpacked::Run unpacked[Unpacked::kMostRuns];
  for_panels(args, block, [&](int64_t panel, float* sums) {
    if (args.rows == 1) {
      const PackedBlock<S> packed(args.matrix, panel, 0);
      const int64_t run_bytes = packed.bytes() / block_runs;
      return multiply<1>({rounded, blocks, block_runs, has_offsets, sums, packed.data() + kPrefetchBytes, run_bytes},
                         packed);
    }
    for (int64_t first = 0; first < blocks; first += at_once) {
      const PackedBlock<S> packed(args.matrix, panel, first);
      const int64_t count = std::min(at_once, blocks - first);
      unpack(packed, count, block_runs, has_offsets, unpacked);
      // Tiles share the fetching of what is unpacked next, so that memory is busy while they compute.
      const int64_t fetch_bytes = round_up(divide_up(packed.bytes(), block_runs * tiles), kCacheLine);
      const uint8_t* upcoming = packed.data() + count * packed.bytes();
      const uint8_t* const enough = upcoming + at_once * packed.bytes();
      for (int64_t row = block.top; row < block.bottom; row += tile_rows) {
        const int64_t height = std::min(tile_rows, block.bottom - row);
        const Tile tile = {rounded + row * runs + first * block_runs * height,
                           count,
                           block_runs,
                           has_offsets,
                           sums + (row - block.top) * kPanelColumns,
                           upcoming,
                           upcoming < enough ? fetch_bytes : 0};
        with_tile_rows<kHeight>(
            height, [&](auto rows) { multiply<decltype(rows)::value>(tile, Unpacked(unpacked, block_runs)); });
        upcoming += tile.fetch_bytes * count * block_runs;
      }
    }
  });
}

}  // namespace

void packed_linear(Context& context, const LinearArgs& args) {
  const PackedFormat& format = format_of(args.matrix);
  Rounding rounding = {};
  decltype(&multiply_block<Scheme<4, false, Range::kWithin16, 32, false>>) multiply_rows = nullptr;
  with_scheme(format, [&](auto scheme) {
    using Math = typename decltype(scheme)::Math;
    // A whole byte's zero point is 128: that is 8 in its high digit, and gone if the instruction takes signed bytes.
    const int32_t whole_byte_zero = Math::kDigits == 2 ? 8 : kWeightBias;
    const int32_t zero = Math::kRange == Range::kWholeByte ? whole_byte_zero : format.zero;
    rounding = {format.block_size, Math::kChainQuads, Math::kGroup, zero};
    multiply_rows = multiply_block<decltype(scheme)>;
  });
  const int64_t tile_rows = even_tile_rows(args.rows, kHeight);
  const RoundedRun* rounded = round_rows(context, args, tile_rows, rounding);
  for_blocks(context, args, tile_rows, kBlockRows,
             [&](const Block& block) { multiply_rows(args, rounded, tile_rows, block); });
}

}  // namespace hotshoe
