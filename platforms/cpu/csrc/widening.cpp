#include "widening.h"

#include <algorithm>

#include "context.h"
#include "packed.h"
#include "simd.h"

namespace hotshoe {
namespace {

constexpr int64_t kPrefetchBytes = 2048;

// float8_e4m3fn's fields, moved into a float16's, give the value over 256. Its NaN was refused at loading.
HOTSHOE_INLINE Vec widen_float8(const uint8_t* codes) {
  return widen(__builtin_convertvector(load_signed(codes), Halves) << 7 & 0xbf80) * 256.0f;
}

template <Storage Kind>
void widen_as(const PackedMatrix& matrix, int64_t panel, int64_t first, int64_t count, float* out) {
  constexpr int kLineBytes = Kind == Storage::kInt8 || Kind == Storage::kFloat8 ? kPanelColumns : kLanes;
  const uint8_t* line = static_cast<const uint8_t*>(matrix.panels) + (panel * matrix.inputs + first) * kLineBytes;
  const int64_t size = matrix.group_size, end = first + count;
  int64_t group = first / size, at = (panel * divide_up(matrix.inputs, size) + group) * kPanelColumns;
  FloatTable table = {};
  if (Kind == Storage::kTabled4) table = read<FloatTable>(matrix.levels);

  for (int64_t input = first; input < end; at += kPanelColumns) {
    __builtin_prefetch(matrix.scales + at + 4 * kPanelColumns);
    __builtin_prefetch(matrix.scales + at + 4 * kPanelColumns + kLanes);
    const Vec scales[2] = {load(matrix.scales + at), load(matrix.scales + at + kLanes)};
    Ints zeros[2] = {};
    for (int half = 0; Kind == Storage::kZeroed4 && half < 2; ++half) {
      zeros[half] = load_signed(static_cast<const uint8_t*>(matrix.levels) + at + half * kLanes) & 0xff;
    }
    for (const int64_t stop = std::min(end, ++group * size); input < stop;
         ++input, line += kLineBytes, out += kPanelColumns) {
      __builtin_prefetch(line + kPrefetchBytes);
      Vec levels[2];
      HOTSHOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        if constexpr (Kind == Storage::kInt8) {
          levels[half] = __builtin_convertvector(load_signed(line + half * kLanes), Vec);
        } else if constexpr (Kind == Storage::kFloat8) {
          levels[half] = widen_float8(line + half * kLanes);
        } else if constexpr (Kind == Storage::kZeroed4) {
          levels[half] = __builtin_convertvector((load_signed(line) >> 4 * half & 15) - zeros[half], Vec);
        } else {
          levels[half] = look_up(table, load_signed(line) >> 4 * half);
        }
      }
      store(out, levels[0] * scales[0]);
      store(out + kLanes, levels[1] * scales[1]);
    }
  }
}

}  // namespace

void widen_panel(const PackedMatrix& matrix, int64_t panel, int64_t first, int64_t count, float* out) {
  if (is_packed(matrix.storage)) return widen_packed_panel(matrix, panel, first, count, out);
  switch (matrix.storage) {
    case Storage::kInt8: return widen_as<Storage::kInt8>(matrix, panel, first, count, out);
    case Storage::kFloat8: return widen_as<Storage::kFloat8>(matrix, panel, first, count, out);
    case Storage::kZeroed4: return widen_as<Storage::kZeroed4>(matrix, panel, first, count, out);
    default: return widen_as<Storage::kTabled4>(matrix, panel, first, count, out);
  }
}

}  // namespace hotshoe
