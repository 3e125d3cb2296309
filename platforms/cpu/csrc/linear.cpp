// out = x @ weight.T + bias. Every output is one chain of multiply-adds that starts from its bias and
// takes the inputs in order. How the work is tiled changes only when a link is made, never its result.

#include <algorithm>
#include <cstring>

#include "context.h"
#include "dot_steps.h"
#include "integer_linear.h"
#include "packed.h"
#include "panels.h"
#include "tiles.h"
#include "widening.h"

namespace hotshoe {
namespace {

// A tile's activations are regrouped as [inputs / kChunk][rows][kChunk]: one pointer then reaches all its
// rows, and a row stride that is a power of two cannot crowd them into one cache set.
constexpr int kChunk = 16;
// A block of activations this large stays in the second-level cache while weights stream past it.
constexpr int64_t kBlockRows = 96, kBlockInputs = 768;
constexpr int64_t kPrefetchBytes = 2048;
// Quantised weights are widened this many at a time, which stay in the first-level cache.
constexpr int64_t kWidenedWeights = 4096;
constexpr int kMostPanels = 4;

constexpr float kZeros[kMostPanels * kPanelColumns] = {};

// Panels of floats are widened to float32. With panels of pairs, an input is two neighbouring ones, in bfloat16.
template <typename Weight>
struct StepFor {
  using Type = FloatStep<float>;
};
#if defined(HOTSHOE_BFLOAT16)
template <>
struct StepFor<BFloat16Pair> {
  using Type = BFloat16Step;
};
#endif

template <typename Weight>
struct Tile {
  const float* x;
  const Weight* weights;
  int64_t panel_stride, inputs;
  Rows start;  // the chains so far
  float* out;
  int64_t out_stride;
  const char* upcoming;  // weights to fetch meanwhile
  int64_t fetch_bytes;   // how many with each input
};

template <int Height, int Panels, typename Weight>
__attribute__((noinline)) void multiply(const Tile<Weight>& tile) {
  using Step = typename StepFor<Weight>::Type;
  Vec sums[Height][2 * Panels];
  HOTSHOE_UNROLL
  for (int row = 0; row < Height; ++row) {
    HOTSHOE_UNROLL
    for (int i = 0; i < 2 * Panels; ++i) sums[row][i] = load(tile.start[row] + i * kLanes);
  }
  const Weight* line = tile.weights;
  const char* upcoming = tile.upcoming;
  const int64_t fetch_bytes = tile.fetch_bytes;
  for (int64_t first = 0; first < tile.inputs; first += kChunk) {
    const float* x = tile.x + first * Height;
    const float* const end = x + std::min<int64_t>(kChunk, tile.inputs - first);
    do {
      HOTSHOE_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        const Weight* weights = line + panel * tile.panel_stride;
        HOTSHOE_UNROLL
        for (size_t byte = 0; byte < sizeof(Weight) * kPanelColumns; byte += 64) {
          __builtin_prefetch(upcoming + panel * tile.panel_stride * sizeof(Weight) + byte);
        }
        std::conditional_t<Step::kValues == 1, Vec, Bits> low, high;
        load_columns(weights, low, high);
        HOTSHOE_UNROLL
        for (int row = 0; row < Height; ++row) {
          sums[row][2 * panel] = Step::add(sums[row][2 * panel], low, x + row * kChunk);
          sums[row][2 * panel + 1] = Step::add(sums[row][2 * panel + 1], high, x + row * kChunk);
        }
      }
      line += kPanelColumns;
      upcoming += fetch_bytes;
    } while (++x != end);
  }
  float* const out = tile.out;
  const int64_t out_stride = tile.out_stride;
  HOTSHOE_UNROLL
  for (int row = 0; row < Height; ++row) {
    HOTSHOE_UNROLL
    for (int i = 0; i < 2 * Panels; ++i) store(out + row * out_stride + i * kLanes, sums[row][i]);
  }
}

// A low tile spans several panels, or too few chains would be under way to hide each link's latency.
constexpr int panels_at_once(int64_t height) {
  // Such a tile also holds a value of each row. With three, AVX2 runs out of registers and spills its sums.
  if (kLanes == 8 && height == 3) return 1;
  return height * kMostPanels <= kTileRows ? kMostPanels : height * 2 <= kTileRows ? 2 : 1;
}

template <typename Weight>
void multiply(const Tile<Weight>& tile, int64_t height, int panels) {
  with_tile_rows(height, [&](auto rows) {
    constexpr int kHeight = decltype(rows)::value, kMost = panels_at_once(kHeight);
    if (panels == kMost) return multiply<kHeight, kMost>(tile);
    if (panels == 2) return multiply<kHeight, std::min(2, kMost)>(tile);
    multiply<kHeight, 1>(tile);
  });
}

// The last panel may hang over the end of the output, so it goes through a buffer.
template <typename Weight>
void multiply_ragged(const Tile<Weight>& tile, int64_t height, int64_t columns) {
  float buffer[kTileRows][kPanelColumns] = {};
  for (int row = 0; row < height; ++row) std::copy_n(tile.start[row], columns, buffer[row]);
  Tile<Weight> buffered = tile;
  buffered.start = {buffer[0], kPanelColumns};
  buffered.out = buffer[0];
  buffered.out_stride = kPanelColumns;
  multiply(buffered, height, 1);
  for (int row = 0; row < height; ++row) std::copy_n(buffer[row], columns, tile.out + row * tile.out_stride);
}

// Where a product finds its weights: `count` inputs of `width` panels, at most `depth(width)` at a time.
template <typename Weight>
struct StoredPanels {
  const Weight* panels;
  int64_t inputs;

  int64_t depth(int) const { return inputs; }
  int64_t stride(int64_t) const { return inputs * kPanelColumns; }
  const Weight* at(int64_t panel, int, int64_t input, int64_t) const {
    return panels + (panel * inputs + input) * kPanelColumns;
  }
};

struct WidenedPanels {
  const PackedMatrix& matrix;
  float* buffer;

  int64_t depth(int width) const { return kWidenedWeights / (width * kPanelColumns); }
  int64_t stride(int64_t count) const { return count * kPanelColumns; }
  const float* at(int64_t panel, int width, int64_t input, int64_t count) const {
    for (int i = 0; i < width; ++i) widen_panel(matrix, panel + i, input, count, buffer + i * stride(count));
    return buffer;
  }
};

class Product {
 public:
  Product(Context& context, const LinearArgs& args)
      : context_(context),
        args_(args),
        in_pairs_(args.matrix.storage == Storage::kBFloat16Pairs),
        inputs_(in_pairs_ ? args.matrix.inputs / 2 : args.matrix.inputs),
        outputs_(args.matrix.outputs),
        tile_rows_(even_tile_rows(args.rows)),
        padded_inputs_(round_up(inputs_, kChunk)),
        regrouped_(context.scratch(args.rows * padded_inputs_)) {}

  void regroup_activations() {
    const int32_t* permutation = args_.matrix.permutation;
    context_.for_rows(divide_up(args_.rows, tile_rows_), tile_rows_ * inputs_, [&](int64_t tile) {
      const int64_t top = tile * tile_rows_, height = std::min(tile_rows_, args_.rows - top);
      for (int64_t row = 0; row < height; ++row) {
        const float* source = args_.take_row(top + row);
        const auto target = [&](int64_t i) {
          return regrouped_ + top * padded_inputs_ + (i / kChunk * height + row) * kChunk + i % kChunk;
        };
        if (in_pairs_) {
          for (int64_t i = 0; i < 2 * inputs_; i += kLanes)
            store(target(i / 2), to_halves(to_bfloat16(load(source + i)) >> 16));
        } else if (permutation) {
          for (int64_t i = 0; i < inputs_; ++i) *target(i) = source[permutation[i]];
        } else {
          for (int64_t i = 0; i < inputs_; i += kLanes) store(target(i), load(source + i, inputs_ - i));
        }
      }
    });
  }

  template <typename Body>
  void for_blocks(const Body& body) const {
    hotshoe::for_blocks(context_, args_, tile_rows_, kBlockRows, body);
  }

  template <typename Panels>
  void run(const Block& block, const Panels& panels) const {
    // Few rows fit in the cache whole, and their weights are best read without a jump.
    const int64_t depth = (block.bottom - block.top) * inputs_ <= kBlockRows * kBlockInputs ? inputs_ : kBlockInputs;
    const int64_t end_whole = std::min(block.end_panel, outputs_ / kPanelColumns);
    for (int64_t first = 0; first < inputs_; first += depth) {
      const int64_t end = std::min(inputs_, first + depth);
      for (int64_t panel = block.first_panel; panel < block.end_panel;) {
        int width = panels_at_once(tile_rows_);
        while (width > 1 && panel + width > end_whole) width /= 2;
        for (int64_t input = first; input < end; input += panels.depth(width)) {
          const int64_t count = std::min(panels.depth(width), end - input);
          run_tiles(block, panels.at(panel, width, input, count), panels.stride(count), panel * kPanelColumns, width,
                    input, count);
        }
        panel += width;
      }
    }
  }

 private:
  template <typename Weight>
  void run_tiles(const Block& block, const Weight* weights, int64_t panel_stride, int64_t column, int width,
                 int64_t input, int64_t count) const {
    const Rows bias = {args_.bias ? args_.bias + column : kZeros, 0};
    // Tiles share the fetching of the next panel, so that memory is busy while the later ones compute.
    const int64_t tiles = divide_up(block.bottom - block.top, tile_rows_);
    const int64_t fetch_bytes = divide_up(kPanelColumns * sizeof(Weight), tiles);
    const char* upcoming = reinterpret_cast<const char*>(weights);
    upcoming += tiles == 1 ? kPrefetchBytes : panel_stride * sizeof(Weight);
    for (int64_t row = block.top; row < block.bottom; row += tile_rows_, upcoming += count * fetch_bytes) {
      const int64_t height = std::min(tile_rows_, block.bottom - row);
      const float* x = regrouped_ + row * padded_inputs_ + input * height;
      float* out = args_.out + row * outputs_ + column;
      const Tile<Weight> tile = {x,   weights,  panel_stride, count,      input == 0 ? bias : Rows{out, outputs_},
                                 out, outputs_, upcoming,     fetch_bytes};
      if (column + kPanelColumns <= outputs_) {
        multiply(tile, height, width);
      } else {
        multiply_ragged(tile, height, outputs_ - column);
      }
    }
  }

  Context& context_;
  const LinearArgs& args_;
  const bool in_pairs_;
  const int64_t inputs_, outputs_, tile_rows_, padded_inputs_;
  float* const regrouped_;
};

}  // namespace

void linear(Context& context, const LinearArgs& args) {
  const PackedMatrix& matrix = args.matrix;
  if (args.rows == 0) return;
  if (multiplies_integers(matrix.storage)) return integer_linear(context, args);
  if (matrix.storage == Storage::kPackedIntegers) return packed_linear(context, args);
  if (matrix.storage == Storage::kAmxPairs) return amx_linear(context, args);
  if (args.rows == 1 && widens_in_registers(matrix)) return widening_linear(context, args);
  Product product(context, args);
  product.regroup_activations();
#if defined(HOTSHOE_BFLOAT16)
  if (matrix.storage == Storage::kBFloat16Pairs) {
    const StoredPanels<BFloat16Pair> panels = {static_cast<const BFloat16Pair*>(matrix.panels), matrix.inputs / 2};
    return product.for_blocks([&](const Block& block) { product.run(block, panels); });
  }
#endif
  if (needs_widening(matrix.storage)) {
    return product.for_blocks([&](const Block& block) {
      alignas(64) float buffer[kWidenedWeights];
      product.run(block, WidenedPanels{matrix, buffer});
    });
  }
  with_panels(matrix, [&](auto* weights) {
    const StoredPanels<std::remove_pointer_t<decltype(weights)>> panels = {weights, matrix.inputs};
    product.for_blocks([&](const Block& block) { product.run(block, panels); });
  });
}

}  // namespace hotshoe
