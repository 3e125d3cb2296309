// From logits to logprobs and tokens, without sorting the vocabulary.

#include <algorithm>
#include <cmath>

#include "calls.h"
#include "context.h"
#include "vector_math.h"

namespace hotshoe {
namespace {

// Long sums are taken in float32 over runs of this length, and in float64 across the runs.
constexpr int64_t kRun = 512;

template <typename Term>
double sum(int64_t size, const Term& term) {
  double total = 0;
  for (int64_t start = 0; start < size; start += kRun) {
    Vec run = {};
    for (int64_t i = start; i < std::min(size, start + kRun); i += kLanes) run += term(i);
    total += lane_sum(run);
  }
  return total;
}

// Passes over NaN.
float maximum(const float* logits, int64_t size) {
  Vec highest = splat(-kInfinity);
  for (int64_t i = 0; i < size; i += kLanes) highest = at_least(highest, load(logits + i, size - i, -kInfinity));
  return lane_max(highest);
}

int32_t argmax(const float* logits, int64_t size) {
  float best = -kInfinity;
  int64_t best_run = 0;
  for (int64_t start = 0; start < size; start += kRun) {
    const float highest = maximum(logits + start, std::min(kRun, size - start));
    if (highest > best) best = highest, best_run = start;
  }
  const int64_t found = std::find(logits + best_run, logits + size, best) - logits;
  return found < size ? found : 0;
}

// The largest cut, from `floor` up to 1, that keeps enough. Positive floats are ordered like their bits.
template <typename KeepsEnough>
float highest_cut(float floor, const KeepsEnough& keeps_enough) {
  uint32_t low = bit_cast<uint32_t>(floor), high = bit_cast<uint32_t>(1.0f);
  while (low < high) {
    const uint32_t middle = high - (high - low) / 2;
    if (keeps_enough(bit_cast<float>(middle))) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return bit_cast<float>(low);
}

int32_t draw(const SampleArgs& args, int64_t row, float* weights) {
  const float* logits = args.logits[row];
  const int64_t size = args.size;
  // Unnormalised probabilities: the likeliest token weighs exactly 1, and the padding 0.
  const float peak = maximum(logits, size);
  for (int64_t i = 0; i < size; i += kLanes) {
    store(weights + i, exp((load(logits + i, size - i, -kInfinity) - peak) / args.temperature[row]));
  }
  const auto mass = [&](float cut, int64_t start, int64_t count) {
    return sum(count, [&](int64_t i) {
      const Vec weight = load(weights + start + i);
      return weight >= cut ? weight : Vec{};
    });
  };

  float cut = std::max(args.min_p[row], std::numeric_limits<float>::min());
  if (args.top_k[row] < size) {
    cut = highest_cut(cut, [&](float trial) {
      return sum(size, [&](int64_t i) { return load(weights + i) >= trial ? splat(1) : Vec{}; }) >= args.top_k[row];
    });
  }
  if (args.top_p[row] < 1) {
    const double needed = args.top_p[row] * mass(cut, 0, size);
    cut = highest_cut(cut, [&](float trial) { return mass(trial, 0, size) >= needed; });
  }

  double remaining = args.uniform[row] * mass(cut, 0, size);
  for (int64_t start = 0; start < size; start += kRun) {
    const int64_t count = std::min(kRun, size - start);
    const double run = mass(cut, start, count);
    if (remaining >= run) {
      remaining -= run;
      continue;
    }
    int64_t chosen = start;  // should rounding leave something over, the run's last kept token takes it
    for (int64_t i = start; i < start + count && remaining >= 0; ++i) {
      if (weights[i] >= cut) chosen = i, remaining -= weights[i];
    }
    return chosen;
  }
  return argmax(logits, size);
}

}  // namespace

void log_softmax(Context& context, const LogSoftmaxArgs& args) {
  const int64_t size = args.size;
  context.for_rows(args.rows, size, [&](int64_t row) {
    const float* logits = args.logits[row];
    const float peak = maximum(logits, size);
    const auto shifted = [&](int64_t i) { return load(logits + i, size - i, -kInfinity) - peak; };
    const float log_total = std::log(sum(size, [&](int64_t i) { return exp(shifted(i)); }));
    for (int64_t i = 0; i < size; i += kLanes) store(args.out + row * size + i, shifted(i) - log_total, size - i);
  });
}

void sample(Context& context, const SampleArgs& args) {
  const int64_t per_thread = args.temperature ? round_up(args.size, 16) : 0;
  float* scratch = context.scratch(context.threads() * per_thread);
  context.for_tasks(args.rows, [&](int64_t row, int thread) {
    const bool greedy = !args.temperature || args.temperature[row] == 0;
    args.out[row] = greedy ? argmax(args.logits[row], args.size) : draw(args, row, scratch + thread * per_thread);
  });
}

}  // namespace hotshoe
