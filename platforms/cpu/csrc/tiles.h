// Cutting rows into register tiles, whose height must be known at compile time.

#pragma once

#include <type_traits>

#include "context.h"
#include "simd.h"

namespace hotshoe {

// The height that covers `rows` in the fewest, most even tiles: 16 rows are 8 + 8, never 12 + 4.
inline int64_t even_tile_rows(int64_t rows) { return divide_up(rows, divide_up(rows, kTileRows)); }

// Calls body(std::integral_constant<int, rows>) for 1 <= rows <= kTileRows.
template <int Rows = kTileRows, typename Body>
void with_tile_rows(int64_t rows, const Body& body) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_tile_rows<Rows - 1>(rows, body);
  }
  body(std::integral_constant<int, Rows>{});
}

}  // namespace hotshoe
