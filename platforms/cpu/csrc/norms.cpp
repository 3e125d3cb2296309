#include <cmath>

#include "calls.h"
#include "context.h"
#include "simd.h"

namespace hotshoe {

void norm(Context& context, const NormArgs& args) {
  const int64_t size = args.size;
  context.for_rows(args.rows, size, [&](int64_t row) {
    const float* x = args.x[row];
    if (args.sum) {
      float* sum = args.sum + row * size;
      for (int64_t i = 0; i < size; i += kLanes) {
        store(sum + i, load(x + i, size - i) + load(args.residual[row] + i, size - i), size - i);
      }
      x = sum;
    }

    float mean = 0;
    if (args.bias) {
      Vec total = {};
      for (int64_t i = 0; i < size; i += kLanes) total += load(x + i, size - i);
      mean = lane_sum(total) / size;
    }
    Vec squares = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec centred = load(x + i, size - i, mean) - mean;
      squares = multiply_add(centred, centred, squares);
    }
    const float scale = 1 / std::sqrt(lane_sum(squares) / size + static_cast<float>(args.eps));

    for (int64_t i = 0; i < size; i += kLanes) {
      Vec result = (load(x + i, size - i) - mean) * scale * load(args.weight + i, size - i);
      if (args.bias) result += load(args.bias + i, size - i);
      store(args.out + row * size + i, result, size - i);
    }
  });
}

}  // namespace hotshoe
