#include <algorithm>
#include <cmath>

#include "calls.h"
#include "context.h"
#include "simd.h"

namespace hotshoe {

void rotary_angles(Context& context, const RotaryAnglesArgs& args) {
  const int64_t pairs = args.pairs;
  const float scale = args.scale;
  context.for_rows(args.rows, pairs * kLanes, [&](int64_t row) {
    float* out = args.out + row * 2 * pairs;
    for (int64_t i = 0; i < pairs; ++i) {
      // Rounded to float32, as it was when the models were trained.
      const float angle = static_cast<float>(args.positions[row]) * args.frequencies[i];
      out[i] = std::cos(angle) * scale;
      out[pairs + i] = std::sin(angle) * scale;
    }
  });
}

void rotary(Context& context, const RotaryArgs& args) {
  const int64_t pairs = args.pairs, size = args.head_size;
  context.for_rows(args.rows, args.heads * size, [&](int64_t row) {
    for (int64_t head = 0; head < args.heads; ++head) {
      const float* x = args.x[row] + head * size;
      float* out = args.out + (row * args.heads + head) * size;
      for (int64_t i = 0; i < pairs; i += kLanes) {
        const int64_t left = pairs - i;
        const Vec cos = load(args.angles[row] + i, left), sin = load(args.angles[row] + pairs + i, left);
        const Vec first = load(x + i, left), second = load(x + pairs + i, left);
        store(out + i, first * cos - second * sin, left);
        store(out + pairs + i, second * cos + first * sin, left);
      }
      std::copy(x + 2 * pairs, x + size, out + 2 * pairs);
    }
  });
}

}  // namespace hotshoe
