// Adds each row's LoRA product. Rows with the same adapter share tiles, so that its weights are read once for them all.
// Every sum has a chain of multiply-adds to itself, which is the same in any tile.

#include <algorithm>
#include <vector>

#include "context.h"
#include "tiles.h"

namespace hotshoe {
namespace {

constexpr int64_t kStripColumns = 1024;
// `b` is read along many rows at once, more than the processor follows by itself.
constexpr int64_t kPrefetchFloats = 64;

// Up to kTileRows rows with one adapter.
struct RowTile {
  int64_t slot, height;
  int64_t rows[kTileRows];
};

// Neighbouring outputs of one part.
struct Strip {
  int64_t part, first, count;
};

std::vector<RowTile> tiles_by_slot(const AddLoraArgs& args) {
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < args.rows; ++row) {
    const int64_t slot = args.slots[row];
    if (slot < 0 || slot >= args.slot_count) continue;
    const int32_t* ranks = args.ranks + slot * args.parts;
    if (*std::max_element(ranks, ranks + args.parts) > 0) rows.push_back(row);
  }
  std::stable_sort(rows.begin(), rows.end(), [&](int64_t a, int64_t b) { return args.slots[a] < args.slots[b]; });
  std::vector<RowTile> tiles;
  for (const int64_t row : rows) {
    if (tiles.empty() || tiles.back().slot != args.slots[row] || tiles.back().height == kTileRows) {
      tiles.push_back({args.slots[row], 0, {}});
    }
    tiles.back().rows[tiles.back().height++] = row;
  }
  return tiles;
}

// Multiplies the tile's rows of x by two rows of `a`. Row i's products go to out[0][i] and out[1][i].
template <int Height>
void shrink(const AddLoraArgs& args, const RowTile& tile, const float* const (&a)[2], float* const (&out)[2]) {
  Vec sums[Height][2] = {};
  const float* x[Height];
  for (int row = 0; row < Height; ++row) x[row] = args.x[tile.rows[row]];
  for_vectors(args.inputs, [&](int64_t first, int64_t count) __attribute__((always_inline)) {
    // The next two rows, which follow these in memory.
    __builtin_prefetch(a[1] + args.inputs + 2 * first);
    const Vec low = load(a[0] + first, count), high = load(a[1] + first, count);
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) {
      const Vec value = load(x[row] + first, count);
      sums[row][0] = multiply_add(value, low, sums[row][0]);
      sums[row][1] = multiply_add(value, high, sums[row][1]);
    }
  });
  HOTSHOE_UNROLL
  for (int row = 0; row < Height; ++row) {
    out[0][row] = lane_sum(sums[row][0]);
    out[1][row] = lane_sum(sums[row][1]);
  }
}

// Adds `narrow`, [rank][kTileRows], times `b` to Vectors vectors of the tile's rows of y. The last has `count` values.
template <int Height, int Vectors>
HOTSHOE_INLINE void expand(const AddLoraArgs& args, const RowTile& tile, const float* narrow, int64_t rank,
                           int64_t column, int64_t count) {
  Vec sums[Height][Vectors] = {};
  const float* b = args.b + tile.slot * args.rank * args.outputs + column;
  for (int64_t k = 0; k < rank; ++k, b += args.outputs, narrow += kTileRows) {
    __builtin_prefetch(b + kPrefetchFloats);
    HOTSHOE_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      const Vec weights = load(b + i * kLanes, count);
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row) sums[row][i] = multiply_add(splat(narrow[row]), weights, sums[row][i]);
    }
  }
  HOTSHOE_UNROLL
  for (int row = 0; row < Height; ++row) {
    HOTSHOE_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      float* y = args.y + tile.rows[row] * args.y_stride + column + i * kLanes;
      store(y, load(y, count) + sums[row][i], count);
    }
  }
}

}  // namespace

void add_lora(Context& context, const AddLoraArgs& args) {
  const std::vector<RowTile> tiles = tiles_by_slot(args);
  if (tiles.empty()) return;
  const int64_t tile_count = tiles.size(), pairs = divide_up(args.rank, 2);
  float* const scratch = context.scratch(tile_count * args.parts * args.rank * kTileRows);
  const auto narrow = [&](int64_t tile, int64_t part, int64_t k) {
    return scratch + ((tile * args.parts + part) * args.rank + k) * kTileRows;
  };
  const auto rank_of = [&](const RowTile& tile, int64_t part) {
    return std::min<int64_t>(args.ranks[tile.slot * args.parts + part], args.rank);
  };

  context.for_rows(tile_count * args.parts * pairs, 2 * args.inputs, [&](int64_t task) {
    const int64_t index = task / (args.parts * pairs), part = task / pairs % args.parts, first = task % pairs * 2;
    const RowTile& tile = tiles[index];
    const int64_t second = std::min(first + 1, rank_of(tile, part) - 1);  // an odd rank's last row is done twice
    if (second < first) return;
    const float* a = args.a + (tile.slot * args.parts + part) * args.rank * args.inputs;
    with_tile_rows(tile.height, [&](auto height) {
      shrink<decltype(height)::value>(args, tile, {a + first * args.inputs, a + second * args.inputs},
                                      {narrow(index, part, first), narrow(index, part, second)});
    });
  });

  std::vector<Strip> strips;
  for (int64_t part = 0, start = 0; part < args.parts; start += args.widths[part++]) {
    for (int64_t done = 0; done < args.widths[part]; done += kStripColumns) {
      strips.push_back({part, start + done, std::min(kStripColumns, args.widths[part] - done)});
    }
  }
  const int64_t strip_count = strips.size();
  context.for_tasks(tile_count * strip_count, [&](int64_t task, int) {
    const RowTile& tile = tiles[task / strip_count];
    const Strip& strip = strips[task % strip_count];
    const int64_t rank = rank_of(tile, strip.part), end = strip.first + strip.count;
    if (rank <= 0) return;
    const float* products = narrow(task / strip_count, strip.part, 0);
    with_tile_rows(tile.height, [&](auto height) {
      constexpr int kHeight = decltype(height)::value;
      int64_t column = strip.first;
      for (; column + 2 * kLanes <= end; column += 2 * kLanes) {
        expand<kHeight, 2>(args, tile, products, rank, column, kLanes);
      }
      for (; column < end; column += kLanes) expand<kHeight, 1>(args, tile, products, rank, column, end - column);
    });
  });
}

}  // namespace hotshoe
