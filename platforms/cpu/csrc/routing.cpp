// Chooses each row's experts. Of two that tie, the one with the lower number wins.

#include <algorithm>
#include <utility>

#include "calls.h"
#include "context.h"
#include "vector_math.h"

namespace hotshoe {
namespace {

// Returns the place of the highest value, or 0 if none is a number.
int64_t best_of(const float* values, int64_t count) {
  Vec peaks = splat(-kInfinity);
  for_vectors(count, [&](int64_t i, int64_t n) { peaks = at_least(peaks, load(values + i, n, -kInfinity)); });
  return (std::find(values, values + count, lane_max(peaks)) - values) % count;
}

void score_experts(const RouteArgs& args, const float* logits, float* scores) {
  const int64_t count = args.experts;
  if (args.sigmoid) {
    return for_vectors(count,
                       [&](int64_t i, int64_t n) { store(scores + i, 1.0f / (1.0f + exp(-load(logits + i, n))), n); });
  }
  const float peak = logits[best_of(logits, count)];
  Vec sums = {};
  for_vectors(count, [&](int64_t i, int64_t n) {
    const Vec weights = exp(load(logits + i, n, -kInfinity) - peak);
    store(scores + i, weights, n);
    sums += weights;
  });
  const float total = lane_sum(sums);
  for_vectors(count, [&](int64_t i, int64_t n) { store(scores + i, load(scores + i, n) / total, n); });
}

// `spare` has room for twice the experts.
void rule_out_groups(const RouteArgs& args, float* merits, float* spare) {
  const int64_t size = args.experts / args.groups;
  float* of_groups = spare + size;
  for (int64_t group = 0; group < args.groups; ++group) {
    std::copy_n(merits + group * size, size, spare);
    of_groups[group] = 0;
    for (int64_t i = 0; i < args.group_rank_by; ++i) {
      of_groups[group] += std::exchange(spare[best_of(spare, size)], -kInfinity);
    }
  }
  for (int64_t i = 0; i < args.chosen_groups; ++i) of_groups[best_of(of_groups, args.groups)] = -kInfinity;
  for (int64_t group = 0; group < args.groups; ++group) {
    if (of_groups[group] != -kInfinity) std::fill_n(merits + group * size, size, -kInfinity);
  }
}

void route_row(const RouteArgs& args, int64_t row, float* scratch) {
  float *scores = scratch, *merits = scores + args.experts;
  score_experts(args, args.logits[row], scores);
  for (int64_t i = 0; i < args.experts; ++i) merits[i] = args.bias ? scores[i] + args.bias[i] : scores[i];
  if (args.chosen_groups < args.groups) rule_out_groups(args, merits, merits + args.experts);

  float* shares = args.shares + row * args.chosen;
  float total = 0;
  for (int64_t i = 0; i < args.chosen; ++i) {
    const int64_t expert = best_of(merits, args.experts);
    merits[expert] = -kInfinity;
    args.out[row * args.chosen + i] = expert;
    shares[i] = scores[expert];
    total += scores[expert];
  }
  const float factor = args.renormalize ? args.scale / (total + 1e-20f) : args.scale;
  for (int64_t i = 0; i < args.chosen; ++i) shares[i] *= factor;
}

}  // namespace

void route(Context& context, const RouteArgs& args) {
  constexpr int64_t kRowsPerTask = 32;
  const int64_t per_thread = round_up(4 * args.experts, 16);
  float* scratch = context.scratch(context.threads() * per_thread);
  context.for_tasks(divide_up(args.rows, kRowsPerTask), [&](int64_t task, int thread) {
    const int64_t end = std::min(args.rows, (task + 1) * kRowsPerTask);
    for (int64_t row = task * kRowsPerTask; row < end; ++row) route_row(args, row, scratch + thread * per_thread);
  });
}

}  // namespace hotshoe
