#include <stdexcept>

#include "calls.h"
#include "context.h"
#include "vector_math.h"

namespace hotshoe {
namespace {

template <typename Function>
void activate(Context& context, const ActivationArgs& args, Function function) {
  const int64_t size = args.size;
  context.for_rows(args.rows, 2 * size, [&](int64_t row) {
    const float* x = args.x[row];
    float* out = args.out + row * size;
    if (args.adjustments) {
      return for_vectors(size, [=, gated = args.gated, by = *args.adjustments](int64_t i, int64_t n) {
        const Vec result = function(at_most(load(x + i, n), splat(by.limit)) * by.alpha) / by.alpha;
        if (!gated) return store(out + i, result, n);
        const Vec linear = at_least(at_most(load(x + size + i, n), splat(by.limit)), splat(-by.limit));
        store(out + i, result * (linear + by.offset), n);
      });
    }
    for_vectors(size, [=, gated = args.gated](int64_t i, int64_t n) {
      const Vec result = function(load(x + i, n));
      store(out + i, gated ? result * load(x + size + i, n) : result, n);
    });
  });
}

}  // namespace

void add(Context& context, const AddArgs& args) {
  const int64_t size = args.size;
  context.for_rows(args.rows, size, [&](int64_t row) {
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec x = load(args.x[row] + i, size - i), y = load(args.y[row] + i, size - i);
      store(args.out + row * size + i, args.multiplies ? x * y : x + y, size - i);
    }
  });
}

void concat(Context& context, const ConcatArgs& args) {
  const int64_t row_size = args.heads * (args.parts[0].size + args.parts[1].size);
  context.for_rows(args.rows, row_size, [&](int64_t row) {
    float* out = args.out + row * row_size;
    for (int64_t head = 0; head < args.heads; ++head) {
      for (const StridedHeads& part : args.parts) {
        const float* source = part.rows[row] + head * part.head_stride;
        for (int64_t i = 0; i < part.size; ++i) *out++ = source[i * part.stride];
      }
    }
  });
}

void activation(Context& context, const ActivationArgs& args) {
  switch (args.kind) {
    case ActivationKind::kSilu: return activate(context, args, [](Vec x) { return x / (1.0f + exp(-x)); });
    case ActivationKind::kGelu: return activate(context, args, [](Vec x) { return x * normal_cdf(x); });
    case ActivationKind::kGeluTanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957691 is 2 * sqrt(2 / pi).
      return activate(context, args, [](Vec x) { return x / (1.0f + exp(-1.5957691f * (x + 0.044715f * x * x * x))); });
    case ActivationKind::kRelu: return activate(context, args, [](Vec x) { return at_least(x, Vec{}); });
    case ActivationKind::kReluSquared: return activate(context, args, [](Vec x) { return x * at_least(x, Vec{}); });
    case ActivationKind::kTanh: return activate(context, args, [](Vec x) { return tanh(x); });
    case ActivationKind::kSigmoid: return activate(context, args, [](Vec x) { return 1.0f / (1.0f + exp(-x)); });
  }
  throw std::invalid_argument("unknown activation");
}

}  // namespace hotshoe
