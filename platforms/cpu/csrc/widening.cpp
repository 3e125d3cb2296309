#include "widening.h"

#include <algorithm>

#include "context.h"
#include "packed.h"
#include "tiles.h"

namespace hotshoe {
namespace {

constexpr int64_t kPrefetchBytes = 2048;

// float8_e4m3fn's fields, moved into a float16's, give the value over 256. Its NaN was refused at loading.
HOTSHOE_INLINE Vec widen_float8(const uint8_t* codes) {
  return widen(__builtin_convertvector(load_signed(codes), Halves) << 7 & 0xbf80) * 256.0f;
}

// Calls take(input, which, low, high) with the weights of `Panels` neighbouring panels, for `count` inputs in order.
template <Storage Kind, int Panels, typename Take>
HOTSHOE_INLINE void for_inputs(const PackedMatrix& matrix, int64_t panel, int64_t first, int64_t count,
                               const Take& take) {
  constexpr int kLineBytes = Kind == Storage::kInt8 || Kind == Storage::kFloat8 ? kPanelColumns : kLanes;
  const uint8_t* line = static_cast<const uint8_t*>(matrix.panels) + (panel * matrix.inputs + first) * kLineBytes;
  const int64_t size = matrix.group_size, end = first + count, groups = divide_up(matrix.inputs, size);
  const int64_t panel_bytes = matrix.inputs * kLineBytes;
  int64_t group = first / size;
  FloatTable table = {};
  if (Kind == Storage::kTabled4) table = read<FloatTable>(matrix.levels);

  for (int64_t input = first; input < end;) {
    Vec scales[Panels][2];
    Ints zeros[Panels][2] = {};
    HOTSHOE_UNROLL
    for (int i = 0; i < 2 * Panels; ++i) {
      const int64_t at = ((panel + i / 2) * groups + group) * kPanelColumns + i % 2 * kLanes;
      __builtin_prefetch(matrix.scales + at + 4 * kPanelColumns);
      scales[i / 2][i % 2] = load(matrix.scales + at);
      if (Kind == Storage::kZeroed4)
        zeros[i / 2][i % 2] = load_unsigned(static_cast<const uint8_t*>(matrix.levels) + at);
    }
    for (const int64_t stop = std::min(end, ++group * size); input < stop; ++input, line += kLineBytes) {
      HOTSHOE_UNROLL
      for (int which = 0; which < Panels; ++which) {
        const uint8_t* codes = line + which * panel_bytes;
        __builtin_prefetch(codes + kPrefetchBytes);
        Vec levels[2];
        HOTSHOE_UNROLL
        for (int half = 0; half < 2; ++half) {
          if constexpr (Kind == Storage::kInt8) {
            levels[half] = __builtin_convertvector(load_signed(codes + half * kLanes), Vec);
          } else if constexpr (Kind == Storage::kFloat8) {
            levels[half] = widen_float8(codes + half * kLanes);
          } else if constexpr (Kind == Storage::kZeroed4) {
            const Ints both = load_unsigned(codes);
            levels[half] = __builtin_convertvector((half ? both >> 4 : both & 15) - zeros[which][half], Vec);
          } else {
            levels[half] = look_up(table, load_unsigned(codes) >> 4 * half);
          }
        }
        take(input, which, levels[0] * scales[which][0], levels[1] * scales[which][1]);
      }
    }
  }
}

template <typename Body>
void with_kind(Storage storage, const Body& body) {
  switch (storage) {
    case Storage::kInt8: return body(std::integral_constant<Storage, Storage::kInt8>{});
    case Storage::kFloat8: return body(std::integral_constant<Storage, Storage::kFloat8>{});
    case Storage::kZeroed4: return body(std::integral_constant<Storage, Storage::kZeroed4>{});
    default: return body(std::integral_constant<Storage, Storage::kTabled4>{});
  }
}

template <Storage Kind, int Panels>
__attribute__((noinline)) void multiply_row(const LinearArgs& args, const float* x, int64_t panel) {
  const int64_t column = panel * kPanelColumns, columns = args.matrix.outputs - column;
  Vec sums[2 * Panels] = {};
  HOTSHOE_UNROLL
  for (int i = 0; i < 2 * Panels; ++i) {
    if (args.bias && i * kLanes < columns) sums[i] = load(args.bias + column + i * kLanes, columns - i * kLanes);
  }
  for_inputs<Kind, Panels>(args.matrix, panel, 0, args.matrix.inputs, [&](int64_t input, int which, Vec low, Vec high) {
    sums[2 * which] = multiply_add(splat(x[input]), low, sums[2 * which]);
    sums[2 * which + 1] = multiply_add(splat(x[input]), high, sums[2 * which + 1]);
  });
  HOTSHOE_UNROLL
  for (int i = 0; i < 2 * Panels; ++i) {
    if (i * kLanes < columns) store(args.out + column + i * kLanes, sums[i], columns - i * kLanes);
  }
}

}  // namespace

void widen_panel(const PackedMatrix& matrix, int64_t panel, int64_t first, int64_t count, float* out) {
  if (is_packed(matrix.storage)) return widen_packed_panel(matrix, panel, first, count, out);
  with_kind(matrix.storage, [&](auto kind) {
    for_inputs<decltype(kind)::value, 1>(matrix, panel, first, count, [=](int64_t input, int, Vec low, Vec high) {
      store(out + (input - first) * kPanelColumns, low);
      store(out + (input - first) * kPanelColumns + kLanes, high);
    });
  });
}

void widening_linear(Context& context, const LinearArgs& args) {
  const PackedMatrix& matrix = args.matrix;
  const float* x = args.take_row(0);
  if (matrix.permutation) {
    float* permuted = context.scratch(matrix.inputs);
    for (int64_t i = 0; i < matrix.inputs; ++i) permuted[i] = x[matrix.permutation[i]];
    x = permuted;
  }
  with_kind(matrix.storage, [&](auto kind) {
    for_blocks(context, args, 1, 1, [&](const Block& block) {
      // Two panels at once hide the latency of each link in their chains.
      int64_t panel = block.first_panel;
      for (; panel + 2 <= block.end_panel; panel += 2) multiply_row<decltype(kind)::value, 2>(args, x, panel);
      if (panel < block.end_panel) multiply_row<decltype(kind)::value, 1>(args, x, panel);
    });
  });
}

}  // namespace hotshoe
