#include <cmath>

#include "calls.h"
#include "context.h"
#include "simd.h"

namespace hotshoe {

void norm(Context& context, const NormArgs& args) {
  context.for_rows(args.rows, args.size, [&](int64_t row) {
    const int64_t size = args.size;
    const float *x = args.x[row], *weight = args.weight, *bias = args.bias;
    if (args.sum) {
      const float* residual = args.residual[row];
      float* sum = args.sum + row * size;
      for_vectors(size, [=](int64_t i, int64_t n) { store(sum + i, load(x + i, n) + load(residual + i, n), n); });
      x = sum;
    }

    Vec total = {}, squares = {};
    if (bias) for_vectors(size, [&](int64_t i, int64_t n) { total += load(x + i, n); });
    const float mean = bias ? lane_sum(total) / size : 0;
    for_vectors(size, [&](int64_t i, int64_t n) {
      const Vec centred = load(x + i, n, mean) - mean;
      squares = multiply_add(centred, centred, squares);
    });
    const float scale = 1 / std::sqrt(lane_sum(squares) / size + static_cast<float>(args.eps));

    float* out = args.out + row * size;
    for_vectors(size, [=](int64_t i, int64_t n) {
      const Vec scaled = (load(x + i, n) - mean) * scale * load(weight + i, n);
      store(out + i, bias ? scaled + load(bias + i, n) : scaled, n);
    });
  });
}

}  // namespace hotshoe
