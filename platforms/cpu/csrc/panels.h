// The layout of a packed matrix. A panel holds kPanelColumns outputs; for each input, their weights lie
// side by side, so a linear layer reads memory strictly in order.

#pragma once

#include <stdexcept>
#include <type_traits>

#include "calls.h"
#include "simd.h"

namespace hotshoe {

// bfloat16 columns i and i + kLanes share a 32-bit lane: a shift and a mask then widen both.
template <typename Weight>
constexpr int panel_slot(int column) {
  return std::is_same_v<Weight, BFloat16> ? column % kLanes * 2 + column / kLanes : column;
}

// Reads one input's weights from a panel.
template <typename Weight>
HOTSHOE_INLINE void load_columns(const Weight* line, Vec& low, Vec& high) {
  if constexpr (std::is_same_v<Weight, BFloat16>) {
    const Bits pairs = read<Bits>(line);
    low = bit_cast<Vec>(pairs << 16);
    high = bit_cast<Vec>(pairs & 0xffff0000);
  } else {
    low = load(line);
    high = load(line + kLanes);
  }
}

// Two neighbouring inputs of one column. Such a matrix's inputs are a multiple of 32.
enum class BFloat16Pair : uint32_t {};

inline bool holds_pairs(Storage storage) { return storage == Storage::kBFloat16Pairs || storage == Storage::kAmxPairs; }

HOTSHOE_INLINE void load_columns(const BFloat16Pair* line, Bits& low, Bits& high) {
  low = read<Bits>(line);
  high = read<Bits>(line + kLanes);
}

// Calls body(panels) with the pointer typed as the matrix is stored.
template <typename Body>
void with_panels(const PackedMatrix& matrix, const Body& body) {
  switch (matrix.storage) {
    case Storage::kFloat32: return body(static_cast<float*>(matrix.panels));
    case Storage::kFloat16: return body(static_cast<Float16*>(matrix.panels));
    case Storage::kBFloat16: return body(static_cast<BFloat16*>(matrix.panels));
    default: throw std::invalid_argument("unknown weight type");
  }
}

}  // namespace hotshoe
