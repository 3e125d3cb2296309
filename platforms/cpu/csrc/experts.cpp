// Products that have a matrix for each group of rows: routed experts, and a matrix for each attention head.
//
// One of these matrices is too small to share among threads at a profit, so a thread takes a whole one where there
// are enough to go round. A row adds up its experts in the order in which it names them.

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "calls.h"
#include "context.h"
#include "simd.h"

namespace hotshoe {
namespace {

// As many rows as a product takes in one pass over its weights.
constexpr int64_t kBatchRows = 96;
// With fewer tasks than this for each thread, some would stand idle at the end.
constexpr int64_t kTasksPerThread = 3;

// Visits to one expert that are multiplied together. A visit is one row's to one of its experts.
struct Batch {
  int64_t expert, first, rows;
};

// The step's visits, sorted by expert.
struct Visits {
  std::vector<int32_t> sorted;  // each as row * chosen + its place among the row's experts
  std::vector<int32_t> places;  // the inverse
  std::vector<Batch> batches;

  explicit Visits(const ExpertsArgs& args) : sorted(args.rows * args.chosen), places(sorted.size()) {
    std::vector<int64_t> next(args.count + 1);
    for (size_t visit = 0; visit < sorted.size(); ++visit) {
      const int64_t expert = args.experts[visit];
      if (expert < 0 || expert >= args.count)
        throw std::out_of_range("a token was routed to an expert that is not there");
      ++next[expert + 1];
    }
    for (int64_t expert = 0; expert < args.count; ++expert) {
      const int64_t rows = next[expert + 1], pieces = divide_up(rows, kBatchRows);
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const int64_t top = rows * piece / pieces;
        batches.push_back({expert, next[expert] + top, rows * (piece + 1) / pieces - top});
      }
      next[expert + 1] += next[expert];
    }
    for (size_t visit = 0; visit < sorted.size(); ++visit) {
      places[visit] = next[args.experts[visit]]++;
      sorted[places[visit]] = visit;
    }
  }
};

class Mixture {
 public:
  Mixture(Context& context, const ExpertsArgs& args)
      : context_(context),
        args_(args),
        visits_(args),
        size_(args.up[0].inputs),
        up_size_(args.up[0].outputs),
        inner_size_(args.down[0].inputs),
        batches_(visits_.batches.size()),
        parts_(context.threads() == 1 ? 1 : divide_up(kTasksPerThread * context.threads(), batches_)),
        batch_rows_(std::min<int64_t>(kBatchRows, visits_.sorted.size())),
        narrow_floats_(round_up(batch_rows_ * std::max(size_, inner_size_), 16)),
        wide_floats_(round_up(batch_rows_ * up_size_, 16)),
        // Whole batches need a buffer for each thread, and batches in parts one for each batch.
        narrow_(context.scratch(context.threads() * narrow_floats_ +
                                (parts_ == 1 ? context.threads() : batches_) * wide_floats_)),
        wide_(narrow_ + context.threads() * narrow_floats_) {}

  void run() {
    if (parts_ == 1) {
      context_.for_tasks_alone(batches_, [&](int64_t batch, int thread, Context& alone) {
        multiply_up(alone, thread, visits_.batches[batch], 0, wide_ + thread * wide_floats_);
        multiply_down(alone, thread, visits_.batches[batch], 0, wide_ + thread * wide_floats_);
      });
    } else {
      for (const auto multiply : {&Mixture::multiply_up, &Mixture::multiply_down}) {
        context_.for_tasks_alone(batches_ * parts_, [&](int64_t task, int thread, Context& alone) {
          const int64_t batch = task / parts_;
          (this->*multiply)(alone, thread, visits_.batches[batch], task % parts_, wide_ + batch * wide_floats_);
        });
      }
    }
    context_.for_rows(args_.rows, args_.chosen * size_, [&](int64_t row) { add_up(row); });
  }

 private:
  void multiply_up(Context& alone, int thread, const Batch& batch, int64_t part, float* wide) const {
    float* x = narrow_ + thread * narrow_floats_;
    for (int64_t i = 0; i < batch.rows; ++i) {
      const int64_t visit = visits_.sorted[batch.first + i];
      const float factor = args_.scales_input ? args_.shares[visit] : 1;
      const float* source = args_.x[visit / args_.chosen];
      float* target = x + i * size_;
      for_vectors(size_, [=](int64_t j, int64_t n) { store(target + j, load(source + j, n) * factor, n); });
    }
    const float* bias = args_.up_bias ? args_.up_bias + batch.expert * up_size_ : nullptr;
    linear(alone, {wide, {x, size_}, batch.rows, args_.up[batch.expert], bias, {part, parts_}});
  }

  void multiply_down(Context& alone, int thread, const Batch& batch, int64_t part, float* wide) const {
    float* inner = narrow_ + thread * narrow_floats_;
    activation(
        alone,
        {inner, {wide, up_size_}, batch.rows, inner_size_, args_.kind, up_size_ > inner_size_, args_.adjustments});
    const float* bias = args_.down_bias ? args_.down_bias + batch.expert * size_ : nullptr;
    float* out = args_.workspace + batch.first * size_;
    linear(alone, {out, {inner, inner_size_}, batch.rows, args_.down[batch.expert], bias, {part, parts_}});
  }

  void add_up(int64_t row) const {
    float* out = args_.out + row * size_;
    std::fill_n(out, size_, 0.0f);
    for (int64_t visit = row * args_.chosen; visit < (row + 1) * args_.chosen; ++visit) {
      const Vec share = splat(args_.scales_input ? 1 : args_.shares[visit]);
      const float* result = args_.workspace + visits_.places[visit] * size_;
      for_vectors(size_, [=](int64_t j, int64_t n) {
        store(out + j, multiply_add(load(result + j, n), share, load(out + j, n)), n);
      });
    }
  }

  Context& context_;
  const ExpertsArgs& args_;
  const Visits visits_;
  const int64_t size_, up_size_, inner_size_, batches_, parts_, batch_rows_, narrow_floats_, wide_floats_;
  float *const narrow_, *const wide_;
};

}  // namespace

void experts(Context& context, const ExpertsArgs& args) {
  if (args.rows > 0) Mixture(context, args).run();
}

void head_linear(Context& context, const HeadLinearArgs& args) {
  const int64_t outputs = args.matrices[0].outputs, blocks = divide_up(args.rows, kBatchRows);
  const int64_t per_thread = round_up(kBatchRows * outputs, 16);
  float* scratch = context.scratch(context.threads() * per_thread);
  context.for_tasks_alone(args.heads * blocks, [&](int64_t task, int thread, Context& alone) {
    const int64_t head = task / blocks, top = task % blocks * kBatchRows, rows = std::min(kBatchRows, args.rows - top);
    float* product = scratch + thread * per_thread;
    linear(alone,
           {product, {args.x[top] + head * args.head_stride, args.x.stride}, rows, args.matrices[head], nullptr, {}});
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(product + row * outputs, outputs, args.out + ((top + row) * args.heads + head) * outputs);
    }
  });
}

}  // namespace hotshoe
