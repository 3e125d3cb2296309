#include "recurrent.h"

#include <algorithm>
#include <cmath>

#include "context.h"
#include "vector_math.h"

namespace hotshoe {
namespace {

constexpr int64_t kConvChannels = 1024;  // in one task

// The columns of a head's state do not affect each other. So it is stored as strips, each [key size][kStripColumns] but
// for a narrower last one, and a strip stays in the first-level cache while a whole run goes by.
constexpr int64_t kStripColumns = 2 * kLanes;

HOTSHOE_INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

void convolve_run(const CausalConvArgs& args, const Run& run, int64_t first, int64_t count, float* history) {
  const int64_t channels = args.channels, kept = args.width - 1;
  const auto state_of = [&](int64_t slot, int64_t age) {
    return args.states.data + (slot * kept + age) * channels + first;
  };
  // A copy, because an early row may overwrite the source before a later one has read it.
  const int32_t source = args.states.routes[run.begin].source;
  for (int64_t i = 0; i < kept; ++i) {
    if (source) std::copy_n(state_of(source, i), count, history + i * kConvChannels);
    if (!source) std::fill_n(history + i * kConvChannels, count, 0.0f);
  }
  for (int64_t row = run.begin; row < run.end; ++row) {
    const auto input = [&](int64_t tap) {
      const int64_t back = row - kept + tap;
      return back >= run.begin ? args.x[back] + first : history + (back - run.begin + kept) * kConvChannels;
    };
    float* out = args.out + row * channels + first;
    for (int64_t tap = 0; tap <= kept; ++tap) {
      const float *x = input(tap), *weight = args.weight + tap * channels + first;
      const float* sum = tap ? out : args.bias ? args.bias + first : nullptr;
      for_vectors(count, [=](int64_t i, int64_t n) {
        store(out + i, multiply_add(load(x + i, n), load(weight + i, n), sum ? load(sum + i, n) : Vec{}), n);
      });
    }
    if (args.applies_silu) for_vectors(count, [=](int64_t i, int64_t n) { store(out + i, silu(load(out + i, n)), n); });
    if (const int32_t target = args.states.routes[row].target) {
      for (int64_t i = 0; i < kept; ++i) std::copy_n(input(i + 1), count, state_of(target, i));
    }
  }
}

// What one token does to one head: the state's decay, and the weight of the token's value.
struct Gates {
  float decay, strength;
};

// A scan's inputs once they are ready for the recurrence.
struct Scan {
  const ScanArgs& args;
  Rows query, key;
  int64_t key_head_stride;
  const Gates* gates;  // [rows][heads]
  const float* skip;   // only without the delta rule
};

// One row of a strip.
template <bool IsFull>
struct StripRow {
  int64_t columns;

  HOTSHOE_INLINE int64_t width() const { return IsFull ? kStripColumns : columns; }
  HOTSHOE_INLINE Vec get(const float* row, int half) const {
    return width() > half * kLanes ? load(row + half * kLanes, width() - half * kLanes) : Vec{};
  }
  HOTSHOE_INLINE void put(float* row, int half, Vec value) const {
    if (width() > half * kLanes) store(row + half * kLanes, value, width() - half * kLanes);
  }
};

// `spare` holds the strip after rows that store no state.
template <bool IsDeltaRule, bool IsFull>
void scan_strip(const Scan& scan, const Run& run, int64_t head, int64_t column, StripRow<IsFull> strip, float* spare) {
  const ScanArgs& args = scan.args;
  const int64_t size = args.key_size, width = strip.width(), place = head * args.value_size + column;
  const int64_t key_offset = head / (args.heads / args.key_heads) * scan.key_head_stride;
  const int64_t out_stride = args.heads * args.value_size;
  const auto strip_in = [&](int64_t slot) {
    return slot ? args.states.data + (slot * out_stride + place) * size : spare;
  };

  const float* from = strip_in(args.states.routes[run.begin].source);
  if (from == spare) std::fill_n(spare, size * width, 0.0f);
  Vec recalled[2] = {};  // key @ state, for the token that comes next
  if constexpr (IsDeltaRule) {
    const float* key = scan.key[run.begin] + key_offset;
    for (int64_t i = 0; i < size; ++i) {
      HOTSHOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        recalled[half] = multiply_add(splat(key[i]), strip.get(from + i * width, half), recalled[half]);
      }
    }
  }

  for (int64_t row = run.begin; row < run.end; ++row) {
    const int64_t next = std::min(row + 1, run.end - 1);
    const float *query = scan.query[row] + key_offset, *key = scan.key[row] + key_offset;
    const float *next_key = scan.key[next] + key_offset, *value = args.value[row] + place;
    __builtin_prefetch(args.value[next] + place);
    __builtin_prefetch(args.out + next * out_stride + place, 1);
    const Gates gates = scan.gates[row * args.heads + head];
    const Vec decay = splat(gates.decay);
    Vec added[2], result[2];
    HOTSHOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Vec given = strip.get(value, half);
      added[half] = (IsDeltaRule ? given - decay * recalled[half] : given) * gates.strength;
      result[half] = IsDeltaRule ? Vec{} : given * scan.skip[head];
      recalled[half] = Vec{};
    }
    float* to = strip_in(args.states.routes[row].target);
    for (int64_t i = 0; i < size; ++i) {
      // A decode waits on memory, and the next strip follows this one.
      __builtin_prefetch(from + (size + i) * width);
      const Vec key_i = splat(key[i]), query_i = splat(query[i]), next_key_i = splat(next_key[i]);
      HOTSHOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Vec state = multiply_add(strip.get(from + i * width, half), decay, key_i * added[half]);
        strip.put(to + i * width, half, state);
        result[half] = multiply_add(query_i, state, result[half]);
        if constexpr (IsDeltaRule) recalled[half] = multiply_add(next_key_i, state, recalled[half]);
      }
    }
    from = to;
    HOTSHOE_UNROLL
    for (int half = 0; half < 2; ++half) strip.put(args.out + row * out_stride + place, half, result[half]);
  }
}

// Scratch memory: a spare strip for each thread, then the gates, then whatever else a scan asks for.
struct ScanScratch {
  int64_t strip_floats;
  float *strips, *rest;
  Gates* gates;

  ScanScratch(Context& context, const ScanArgs& args, int64_t other_floats)
      : strip_floats(round_up(args.key_size * kStripColumns, 16)) {
    const int64_t all_strips = context.threads() * strip_floats;
    const int64_t gate_floats = round_up(2 * args.states.rows * args.heads, 16);
    strips = context.scratch(all_strips + gate_floats + other_floats);
    gates = reinterpret_cast<Gates*>(strips + all_strips);
    rest = strips + all_strips + gate_floats;
  }
};

template <bool IsDeltaRule>
void run_scan(Context& context, const Scan& scan, const ScanScratch& scratch) {
  const ScanArgs& args = scan.args;
  const std::vector<Run> runs = args.states.runs();
  const int64_t run_count = runs.size();
  // Decodes are shared out by head. Prompts are few and long, so they go by strip, to keep many threads busy.
  const int64_t task_columns = args.states.rows > 8 * run_count ? kStripColumns : args.value_size;
  const int64_t per_head = divide_up(args.value_size, task_columns), per_run = args.heads * per_head;
  context.for_tasks(run_count * per_run, [&](int64_t task, int thread) {
    const Run& run = runs[task / per_run];
    const int64_t head = task % per_run / per_head, first = task % per_head * task_columns;
    float* spare = scratch.strips + thread * scratch.strip_floats;
    for (int64_t column = first; column < std::min(first + task_columns, args.value_size); column += kStripColumns) {
      const int64_t columns = args.value_size - column;
      if (columns >= kStripColumns) {
        scan_strip<IsDeltaRule>(scan, run, head, column, StripRow<true>{}, spare);
      } else {
        scan_strip<IsDeltaRule>(scan, run, head, column, StripRow<false>{columns}, spare);
      }
    }
  });
}

void scale_to_length(const float* x, int64_t size, float length, float* out) {
  Vec squares = {};
  for_vectors(size, [&](int64_t i, int64_t n) { squares = multiply_add(load(x + i, n), load(x + i, n), squares); });
  const float scale = length / std::sqrt(lane_sum(squares) + 1e-6f);
  for_vectors(size, [=](int64_t i, int64_t n) { store(out + i, load(x + i, n) * scale, n); });
}

}  // namespace

void causal_conv(Context& context, const CausalConvArgs& args) {
  const std::vector<Run> runs = args.states.runs();
  const int64_t parts = divide_up(args.channels, kConvChannels), per_thread = args.width * kConvChannels;
  float* scratch = context.scratch(context.threads() * per_thread);
  context.for_tasks(runs.size() * parts, [&](int64_t task, int thread) {
    const int64_t first = task % parts * kConvChannels, count = std::min(kConvChannels, args.channels - first);
    convolve_run(args, runs[task / parts], first, count, scratch + thread * per_thread);
  });
}

void delta_rule(Context& context, const DeltaRuleArgs& call) {
  const ScanArgs& args = call.scan;
  const int64_t rows = args.states.rows, size = args.key_size, head_stride = 2 * rows * size;
  // Each key head's queries and keys lie together, as [rows][2][size], in the order in which a strip reads them.
  const ScanScratch scratch(context, args, args.key_heads * head_stride);
  context.for_rows(rows, 2 * args.key_heads * size, [&](int64_t row) {
    for (int64_t head = 0; head < args.key_heads; ++head) {
      float* pair = scratch.rest + head * head_stride + row * 2 * size;
      scale_to_length(args.query[row] + head * size, size, 1 / std::sqrt(static_cast<float>(size)), pair);
      scale_to_length(args.key[row] + head * size, size, 1, pair + size);
    }
    for (int64_t head = 0; head < args.heads; ++head) {
      const float step = softplus(args.time_steps[row][head] + args.step_bias[head]);
      scratch.gates[row * args.heads + head] = {exp(splat(-args.decay_rates[head] * step))[0],
                                                1 / (1 + std::exp(-call.strengths[row][head]))};
    }
  });
  const Rows query = {scratch.rest, 2 * size}, key = {scratch.rest + size, 2 * size};
  run_scan<true>(context, {args, query, key, head_stride, scratch.gates, nullptr}, scratch);
}

void selective_scan(Context& context, const SelectiveScanArgs& call) {
  const ScanArgs& args = call.scan;
  const ScanScratch scratch(context, args, 0);
  context.for_rows(args.states.rows, 64 * args.heads, [&](int64_t row) {
    for (int64_t head = 0; head < args.heads; ++head) {
      const float unlimited = softplus(args.time_steps[row][head] + args.step_bias[head]);
      const float step = at_most(at_least(splat(unlimited), splat(call.least_step)), splat(call.most_step))[0];
      scratch.gates[row * args.heads + head] = {exp(splat(-args.decay_rates[head] * step))[0], step};
    }
  });
  run_scan<false>(context, {args, args.query, args.key, args.key_size, scratch.gates, call.skip}, scratch);
}

void gated_norm(Context& context, const GatedNormArgs& args) {
  const int64_t size = args.group_size;
  const bool gate_first = args.gate_first;
  context.for_rows(args.rows, 4 * args.size, [&](int64_t row) {
    for (int64_t first = 0; first < args.size; first += size) {
      const float *x = args.x[row] + first, *gate = args.gate[row] + first, *weight = args.weight + first;
      float* out = args.out + row * args.size + first;
      Vec squares = {};
      for_vectors(size, [&](int64_t i, int64_t n) {
        const Vec plain = load(x + i, n), gated = plain * silu(load(gate + i, n));
        const Vec normalised = gate_first ? gated : plain;
        squares = multiply_add(normalised, normalised, squares);
        store(out + i, gated, n);
      });
      const float scale = 1 / std::sqrt(lane_sum(squares) / size + static_cast<float>(args.eps));
      for_vectors(size,
                  [=](int64_t i, int64_t n) { store(out + i, load(out + i, n) * scale * load(weight + i, n), n); });
    }
  });
}

}  // namespace hotshoe
