// Quantised panels whose products are float32: they are widened a piece at a time, to exactly the matrix that
// they stand for.
//
// A panel's codes are [inputs][kPanelColumns] bytes, or at 4 bits [inputs][kLanes] with column i in the low half of a
// byte and column i + kLanes in the high half. Scales and zeros are [panel][group][kPanelColumns].

#pragma once

#include "calls.h"

namespace hotshoe {

inline bool is_packed(Storage storage) { return storage == Storage::kPacked || storage == Storage::kPackedIntegers; }
inline bool needs_widening(Storage storage) {
  return (storage >= Storage::kInt8 && storage <= Storage::kTabled4) || is_packed(storage);
}

// Writes `count` inputs of a panel, from `first` on, as a float32 panel.
void widen_panel(const PackedMatrix&, int64_t panel, int64_t first, int64_t count, float* out);

// The product for one row, which has no others to share the widening with. It gives the bits of the widened panels'.
inline bool widens_in_registers(const PackedMatrix& matrix) {
  return needs_widening(matrix.storage) && !is_packed(matrix.storage);
}
void widening_linear(Context&, const LinearArgs&);

}  // namespace hotshoe
