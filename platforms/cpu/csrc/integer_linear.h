#pragma once

#include "calls.h"

namespace hotshoe {

inline bool multiplies_integers(Storage storage) {
  return storage == Storage::kIntegers8 || storage == Storage::kIntegers4;
}

void pack_integers(Context&, const PackArgs&);
void integer_linear(Context&, const LinearArgs&);
void copy_integer_row(const PackedMatrix&, int64_t id, float* out);

}  // namespace hotshoe
