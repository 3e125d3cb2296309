// Cutting rows into register tiles, whose height must be known at compile time, and a product into tasks.

#pragma once

#include <type_traits>

#include "calls.h"
#include "context.h"
#include "simd.h"

namespace hotshoe {

// The height that covers `rows` in the fewest, most even tiles: 16 rows are 8 + 8, never 12 + 4.
inline int64_t even_tile_rows(int64_t rows, int64_t most = kTileRows) { return divide_up(rows, divide_up(rows, most)); }

// Calls body(std::integral_constant<int, rows>) for 1 <= rows <= Rows.
template <int Rows = kTileRows, typename Body>
void with_tile_rows(int64_t rows, const Body& body) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_tile_rows<Rows - 1>(rows, body);
  }
  body(std::integral_constant<int, Rows>{});
}

struct Block {
  int64_t top, bottom, first_panel, end_panel;
  int thread;
};

// Calls body(block) for blocks of whole tiles, about `block_rows` high at most, that cover a product's `columns`.
template <typename Body>
void for_blocks(Context& context, const LinearArgs& args, int64_t tile_rows, int64_t block_rows, const Body& body) {
  constexpr int64_t kWeightsPerTask = 1 << 20, kLeastWeightsPerTask = 1 << 18, kTasksPerThread = 3;
  const int64_t all_panels = divide_up(args.matrix.outputs, kPanelColumns),
                parts = std::max<int64_t>(args.columns.count, 1);
  const int64_t first = all_panels * args.columns.index / parts;
  const int64_t panels = all_panels * (args.columns.index + 1) / parts - first, outputs = panels * kPanelColumns;
  const int64_t tiles = divide_up(args.rows, tile_rows), blocks = divide_up(args.rows, block_rows);
  // Threads finish together, even on unequal cores, if each has a few tasks. Small products get just one for each.
  const int64_t weights = divide_up(tiles, blocks) * outputs * args.matrix.inputs;
  const int64_t few_each = std::min(kTasksPerThread * context.threads(), weights / kLeastWeightsPerTask);
  const int64_t wanted = std::max(few_each, divide_up(weights, kWeightsPerTask));
  const int64_t strips = std::min(panels, round_up(wanted, context.threads()));
  context.for_tasks(blocks * strips, [&](int64_t task, int thread) {
    const int64_t block = task / strips, strip = task % strips;
    const int64_t top = tiles * block / blocks * tile_rows,
                  bottom = std::min(args.rows, tiles * (block + 1) / blocks * tile_rows);
    body(Block{top, bottom, first + panels * strip / strips, first + panels * (strip + 1) / strips, thread});
  });
}

}  // namespace hotshoe
