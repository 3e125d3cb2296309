// A mixture of experts. Each expert multiplies only the rows that chose it, and a row adds up its experts in the
// order of their numbers.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "calls.h"
#include "context.h"
#include "simd.h"

namespace hotshoe {
namespace {

struct Visit {
  int64_t row;
  float share;
};

std::vector<std::vector<Visit>> route(const ExpertsArgs& args) {
  std::vector<std::vector<Visit>> visits(args.experts);
  std::vector<float> weights(args.experts);
  std::vector<int64_t> chosen(args.chosen);
  for (int64_t row = 0; row < args.rows; ++row) {
    const float* logits = args.logits[row];
    const float peak = *std::max_element(logits, logits + args.experts);
    std::transform(logits, logits + args.experts, weights.begin(), [&](float logit) { return std::exp(logit - peak); });
    const float total = std::accumulate(weights.begin(), weights.end(), 0.0f);
    float kept = 0 * total;  // NaN if any logit is, so that the row fails visibly
    for (int64_t& expert : chosen) {
      expert = std::max_element(weights.begin(), weights.end()) - weights.begin();
      kept += std::exchange(weights[expert], -1.0f);
    }
    for (const int64_t expert : chosen) {
      // Among NaNs one expert may come up twice, and the workspace has room for a row only once.
      if (!visits[expert].empty() && visits[expert].back().row == row) continue;
      visits[expert].push_back({row, std::exp(logits[expert] - peak) / (args.renormalize ? kept : total)});
    }
  }
  return visits;
}

}  // namespace

void experts(Context& context, const ExpertsArgs& args) {
  const int64_t size = args.gate_up[0].inputs, inner = args.down[0].inputs;
  float *narrow = args.workspace, *wide = narrow + args.rows * size, *gated = wide + args.rows * 2 * inner;
  std::fill_n(args.out, args.rows * size, 0.0f);
  const auto all_visits = route(args);
  for (int64_t expert = 0; expert < args.experts; ++expert) {
    const std::vector<Visit>& visits = all_visits[expert];
    const int64_t rows = visits.size();
    if (rows == 0) continue;
    context.for_rows(rows, size, [&](int64_t i) { std::copy_n(args.x[visits[i].row], size, narrow + i * size); });
    linear(context, {wide, {narrow, size}, rows, args.gate_up[expert], nullptr});
    activation(context, {gated, {wide, 2 * inner}, rows, inner, args.kind, true});
    linear(context, {narrow, {gated, inner}, rows, args.down[expert], nullptr});
    context.for_rows(rows, size, [&](int64_t i) {
      float* out = args.out + visits[i].row * size;
      for (int64_t j = 0; j < size; j += kLanes) {
        store(out + j,
              multiply_add(load(narrow + i * size + j, size - j), splat(visits[i].share), load(out + j, size - j)),
              size - j);
      }
    });
  }
}

}  // namespace hotshoe
