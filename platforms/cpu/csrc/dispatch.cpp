// Runs a list of calls. Neighbours that work row by row are run together, which saves barriers and trips through
// memory.

#include "dispatch.h"

#include <stdexcept>

#include "recurrent.h"
#include "row_calls.h"

namespace hotshoe {
namespace {

// With fewer, reading the weights takes longer than multiplying.
constexpr int64_t kLeastRows = 32;

template <typename Args>
void invoke(void (*kernel)(Context&, const Args&), Context& context, const Call& call) {
  kernel(context, arguments<Args>(call));
}

void run(Context& context, const Call& call) {
  switch (call.kernel) {
    case Kernel::kPack: return invoke(pack, context, call);
    case Kernel::kQuantize: return invoke(quantize, context, call);
    case Kernel::kLinear: return invoke(linear, context, call);
    case Kernel::kLookup: return invoke(lookup, context, call);
    case Kernel::kAdd: return invoke(add, context, call);
    case Kernel::kNorm: return invoke(norm, context, call);
    case Kernel::kRotaryAngles: return invoke(rotary_angles, context, call);
    case Kernel::kRotary: return invoke(rotary, context, call);
    case Kernel::kActivation: return invoke(activation, context, call);
    case Kernel::kAttention: return invoke(attention, context, call);
    case Kernel::kLogSoftmax: return invoke(log_softmax, context, call);
    case Kernel::kSample: return invoke(sample, context, call);
    case Kernel::kExperts: return invoke(experts, context, call);
    case Kernel::kRoute: return invoke(route, context, call);
    case Kernel::kHeadLinear: return invoke(head_linear, context, call);
    case Kernel::kCausalConv: return invoke(causal_conv, context, call);
    case Kernel::kDeltaRule: return invoke(delta_rule, context, call);
    case Kernel::kSelectiveScan: return invoke(selective_scan, context, call);
    case Kernel::kGatedNorm: return invoke(gated_norm, context, call);
    case Kernel::kConcat: return invoke(concat, context, call);
    case Kernel::kAddLora: return invoke(add_lora, context, call);
  }
  throw std::invalid_argument("unknown kernel");
}

void produce_row(const Call& call, int64_t row) {
  Context alone(1);
  if (call.kernel == Kernel::kNorm) return norm(alone, slice_rows(arguments<NormArgs>(call), row, 1));
  activation(alone, slice_rows(arguments<ActivationArgs>(call), row, 1));
}

// Where a norm or an activation feeds a product, each row goes through it in the product's first pass.
// Returns false, with nothing done, for any other two calls.
bool run_fused(Context& context, const Call& first, const Call& second) {
  if (second.kernel != Kernel::kLinear) return false;
  LinearArgs product = arguments<LinearArgs>(second);
  const auto feeds = [&](const auto& args) {
    return args.out == product.x.data && args.size == product.x.stride && args.rows == product.rows;
  };
  if (!(first.kernel == Kernel::kNorm && feeds(arguments<NormArgs>(first))) &&
      !(first.kernel == Kernel::kActivation && feeds(arguments<ActivationArgs>(first)))) {
    return false;
  }
  product.producer = &first;
  product.produce = produce_row;
  linear(context, product);
  return true;
}

// Returns how many calls it ran: one, or two that are fused.
int64_t run_next(Context& context, const Call* calls, int64_t count) {
  if (count > 1 && run_fused(context, calls[0], calls[1])) return 2;
  run(context, calls[0]);
  return 1;
}

// Takes each block of rows through all of a chain on one thread, so its activations never leave that core. Every
// block reads all the weights, so this is for many rows and small layers. Returns how many calls it ran, or 0.
int64_t run_by_blocks(Context& context, const Call* calls, int64_t count) {
  constexpr int64_t kMostRows = 128, kMostWeights = 12 << 20;  // which a last-level cache holds
  const int64_t rows = rows_of(calls[0]);
  if (rows < kLeastRows * context.threads()) return 0;
  const int64_t length = chain_length(calls, count, kMostWeights);
  if (length < 2) return 0;
  const int64_t blocks = round_up(divide_up(rows, kMostRows), context.threads());
  context.for_tasks_alone(blocks, [&](int64_t block, int, Context& alone) {
    const int64_t top = rows * block / blocks, bottom = rows * (block + 1) / blocks;
    const auto parts = slice_chain(calls, length, top, bottom - top);
    for (int64_t i = 0; i < length;) i += run_next(alone, &parts[i], length - i);
  });
  return length;
}

// How many of the last calls form a chain that ends in the result.
int64_t last_chain_length(const Call* calls, int64_t count, const WantedRows& wanted) {
  int64_t length = 0;
  while (length < std::min<int64_t>(count, kLongestChain) && rows_of(calls[count - 1 - length]) == wanted.total_rows)
    ++length;
  if (length == 0 || chain_length(calls + count - length, length) != length) return 0;
  bool gives_result = false;
  with_row_arguments(calls[count - 1], [&](auto args) {
    for_operands(args, [&](const float* data, int64_t stride, int64_t, bool is_written) {
      gives_result |= is_written && data == wanted.result.data && stride == wanted.result.stride;
    });
  });
  return gives_result ? length : 0;
}

}  // namespace

void run_calls(Context& context, const Call* calls, int64_t count) {
  for (int64_t i = 0; i < count;) {
    const int64_t ran = run_by_blocks(context, calls + i, count - i);
    i += ran ? ran : run_next(context, calls + i, count - i);
  }
}

void run_calls(Context& context, const Call* calls, int64_t count, const WantedRows& wanted) {
  const int64_t length = wanted.total_rows > kLeastRows ? last_chain_length(calls, count, wanted) : 0;
  run_calls(context, calls, count - length);
  for (int64_t i = 0; length && i < wanted.count;) {
    const int64_t top = wanted.rows[i];
    int64_t last = top;
    for (; i < wanted.count && wanted.rows[i] >= last && wanted.rows[i] - last <= kLeastRows; ++i)
      last = wanted.rows[i];
    if (top < 0 || last >= wanted.total_rows) throw std::out_of_range("a wanted row lies outside the result");
    const auto parts = slice_chain(calls + count - length, length, top, last + 1 - top);
    run_calls(context, parts.data(), length);
  }
}

}  // namespace hotshoe
