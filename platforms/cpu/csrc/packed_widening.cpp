// Packed weights as the float32 matrix that they stand for: for embeddings, and for products that round nothing.

#include "packed.h"

namespace hotshoe {

void widen_packed_panel(const PackedMatrix& matrix, int64_t panel, int64_t first, int64_t count, float* out) {
  const PackedFormat& format = format_of(matrix);
  with_scheme(format, [&](auto scheme) {
    using S = decltype(scheme);
    const int32_t zero = format.zero;
    const int64_t block_runs = format.block_size / kRun;
    PackedBlock<S> block(matrix, panel, first / format.block_size);
    int64_t run = first / kRun % block_runs;
    for (const float* end = out + count * kPanelColumns; out != end; out += kRun * kPanelColumns) {
      for (int half = 0; half < 2; ++half) {
        for (int quad = 0; quad < kRunQuads; ++quad) {
          const int group = quad * 4 / S::Math::kGroup;
          const Vec scale = block.scale(half) * __builtin_convertvector(block.group_scale(run, group, half), Vec);
          const Vec offset = format.has_offsets ? block.offset(run, group, half) : splat(-0.0f);
          const Bits raised = block.raised_levels(run, quad, half);
          for (int i = 0; i < 4; ++i) {
            const Vec level = __builtin_convertvector(bit_cast<Ints>(raised >> 8 * i & 0xff) - zero, Vec);
            store(out + (quad * 4 + i) * kPanelColumns + half * kLanes, level * scale + offset);
          }
        }
      }
      if (++run == block_runs) {
        run = 0;
        block.advance();
      }
    }
  });
}

}  // namespace hotshoe
