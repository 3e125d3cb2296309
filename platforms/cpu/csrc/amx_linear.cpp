// Linear layers on AMX, in bfloat16. The instruction adds in an order of its own, so it takes every number of rows,
// even one, or a row's bits would depend on its batch.

#include <stdexcept>

#include "dot_steps.h"
#include "panels.h"
#include "tiles.h"

namespace hotshoe {

#if defined(HOTSHOE_AMX)
namespace {

// A register is 16 rows of 16 lanes. Four hold the sums of 32 rows by a panel, and two each the activations and
// weights.
constexpr int kSide = 16, kHeight = 2 * kSide, kStepInputs = 2 * kSide;
constexpr int64_t kBlockBytes = 512 << 10, kPrefetchBytes = 4096, kCacheLine = 64;
static_assert(kLanes == kSide);

struct RoundedStep {
  BFloat16 rows[kHeight][kStepInputs];  // rows past the last are multiplied as they are, and their sums dropped
};

template <bool Tall>
void multiply(const RoundedStep* x, const BFloat16Pair* weights, int64_t steps, bool fetches, const float* bias,
              float (&sums)[kHeight][kPanelColumns]) {
  constexpr int64_t kLineBytes = kPanelColumns * sizeof(BFloat16Pair), kRowBytes = sizeof(x->rows[0]);
  amx_load<0>(bias, 0);
  amx_load<1>(bias + kSide, 0);
  if constexpr (Tall) {
    amx_load<2>(bias, 0);
    amx_load<3>(bias + kSide, 0);
  }
  for (const RoundedStep* end = x + steps; x != end; ++x, weights += kSide * kPanelColumns) {
    for (int64_t byte = 0; fetches && byte < kSide * kLineBytes; byte += kCacheLine)
      __builtin_prefetch(reinterpret_cast<const char*>(weights) + kPrefetchBytes + byte, 0, 2);
    amx_load<4>(x->rows[0], kRowBytes);
    amx_load<6>(weights, kLineBytes);
    amx_multiply<0, 4, 6>();
    amx_load<7>(weights + kSide, kLineBytes);
    amx_multiply<1, 4, 7>();
    if constexpr (Tall) {
      amx_load<5>(x->rows[kSide], kRowBytes);
      amx_multiply<2, 5, 6>();
      amx_multiply<3, 5, 7>();
    }
  }
  amx_store<0>(sums[0], sizeof(sums[0]));
  amx_store<1>(sums[0] + kSide, sizeof(sums[0]));
  if constexpr (Tall) {
    amx_store<2>(sums[kSide], sizeof(sums[0]));
    amx_store<3>(sums[kSide] + kSide, sizeof(sums[0]));
  }
}

void multiply_block(const LinearArgs& args, const RoundedStep* rounded, const Block& block) {
  const int64_t outputs = args.matrix.outputs, steps = args.matrix.inputs / kStepInputs;
  static const AmxShapes shapes;
  amx_configure(shapes);  // torch's own kernels may have left other shapes on this thread
  for (int64_t panel = block.first_panel; panel < block.end_panel; ++panel) {
    const int64_t column = panel * kPanelColumns, columns = std::min<int64_t>(kPanelColumns, outputs - column);
    const auto* weights = static_cast<const BFloat16Pair*>(args.matrix.panels) + column * steps * kSide;
    alignas(64) float bias[kPanelColumns] = {}, sums[kHeight][kPanelColumns];
    if (args.bias) std::copy_n(args.bias + column, columns, bias);
    for (int64_t top = block.top; top < block.bottom; top += kHeight) {
      const int64_t height = std::min<int64_t>(kHeight, block.bottom - top);
      const auto multiply_tile = height > kSide ? multiply<true> : multiply<false>;
      multiply_tile(rounded + top / kHeight * steps, weights, steps, top == block.top, bias, sums);
      for (int64_t row = 0; row < height; ++row) {
        float* out = args.out + (top + row) * outputs + column;
        for_vectors(columns, [&](int64_t i, int64_t count) { store(out + i, load(sums[row] + i), count); });
      }
    }
  }
  amx_release();
}

}  // namespace

void amx_linear(Context& context, const LinearArgs& args) {
  const int64_t inputs = args.matrix.inputs, steps = inputs / kStepInputs, tile_bytes = steps * sizeof(RoundedStep);
  auto* rounded =
      reinterpret_cast<RoundedStep*>(context.scratch(divide_up(args.rows, kHeight) * tile_bytes / sizeof(float)));
  context.for_rows(args.rows, inputs, [&](int64_t row) {
    const float* x = args.take_row(row);
    for (int64_t i = 0; i < inputs; i += kLanes) {
      BFloat16* target = rounded[row / kHeight * steps + i / kStepInputs].rows[row % kHeight] + i % kStepInputs;
      store(target, to_halves(to_bfloat16(load(x + i)) >> 16));
    }
  });
  const int64_t block_rows = std::max<int64_t>(2, kBlockBytes / tile_bytes) * kHeight;
  for_blocks(context, args, kHeight, block_rows, [&](const Block& block) { multiply_block(args, rounded, block); });
}
#else
void amx_linear(Context&, const LinearArgs&) { throw std::invalid_argument("these kernels were built without AMX"); }
#endif

}  // namespace hotshoe
