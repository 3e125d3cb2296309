// Paged and cacheless attention. New keys and values are first written to pages, and always read back from
// there. A score is one chain along the head, an output one chain along absolute positions, and a masked
// position adds an exact zero to it. So a token's result does not depend on how its prompt was chunked.
//
// A cached sequence is cut into segments at fixed positions. Each has a softmax of its own, and they are merged in
// order. A segment's pages thus stay in a core's cache for all its queries, and threads can share one long decode.

#include <algorithm>

#include "attention_tile.h"
#include "tiles.h"
#include "vector_math.h"

namespace hotshoe {
namespace {

constexpr int64_t kSegmentTokens = 512;

// One query's result, as its segments are merged in order. A segment that it does not see changes no bit.
struct Result {
  float* out;
  Softmax& so_far;
  int64_t size;

  void start(float sink) const {
    so_far = {sink, sink == -kInfinity ? 0.0f : 1.0f};
    if (so_far.total != 0) std::fill_n(out, size, 0.0f);
  }

  void merge(Softmax more, const float* sums, float factor) const {
    if (so_far.total == 0) {
      so_far = more;
      return for_vectors(size, [=](int64_t i, int64_t n) { store(out + i, load(sums + i) * factor, n); });
    }
    const float peak = std::max(so_far.peak, more.peak);
    const Vec shares = bounded_exp(Vec{so_far.peak - peak, more.peak - peak});
    const float old_share = shares[0], new_share = shares[1];
    so_far = {peak, so_far.total * old_share + more.total * new_share};
    for_vectors(size, [=](int64_t i, int64_t n) {
      store(out + i, load(out + i, n) * old_share + load(sums + i) * factor * new_share, n);
    });
  }

  void finish() const {
    for_vectors(size, [=, total = so_far.total](int64_t i, int64_t n) { store(out + i, load(out + i, n) / total, n); });
  }
};

// Queries of one span and key head that go through the segments together, and a thread's memory for them.
struct QueryBatch {
  static constexpr int64_t kMostTiles = 8, kMostQueries = kMostTiles * kTileRows;

  const Span& span;
  int64_t kv_head, count, tile_rows;
  Query* queries;
  float *words, *scratch;
};

template <typename Format>
class Attention {
 public:
  Attention(Context& context, const AttentionArgs& args)
      : context_(context),
        args_(args),
        width_(round_up(args.head_size, kPageTokens)),
        value_width_(round_up(args.value_size, kPageTokens)),
        head_stride_((width_ + (args.value.data ? value_width_ : 0)) * kPageTokens),
        group_(args.heads / args.kv_heads),
        step_(args, args.kv_heads * head_stride_),
        spans_(step_.spans.size()),
        segment_tokens_(args.cache ? kSegmentTokens : round_up(step_.longest, kPageTokens)),
        segments_(divide_up(step_.longest, segment_tokens_)),
        // With few queries, whole heads would not go round, or not evenly.
        shares_segments_(context.threads() > 1 && segments_ > 1 &&
                         args.rows * args.heads <= kSharedQueries * context.threads()),
        per_thread_(QueryBatch::kMostQueries * (kQueryFloats + width_) + width_ + kTileRows * value_width_ +
                    (kTileRows + 1) * segment_tokens_) {
    const int64_t queries = args.rows * args.heads;
    const int64_t kept_floats = shares_segments_ ? queries * segments_ * kept_stride() : 0;
    const int64_t own_pages = args.cache ? 0 : step_.pages.size() * args.kv_heads * head_stride_;
    scratch_ = context.scratch(context.threads() * per_thread_ + kept_floats + own_pages);
    kept_ = scratch_ + context.threads() * per_thread_;
    storage_ = static_cast<typename Format::Stored*>(args.cache ? args.cache : kept_ + kept_floats);
  }

  void run() {
    // A lone decode with one key head still has work for several threads, in its many query heads.
    const int64_t parts =
        std::min(divide_up(group_, kTileRows), divide_up(context_.threads(), spans_ * args_.kv_heads));
    // A task that is the only one to read its new keys writes them too, which saves decodes a barrier.
    const bool tasks_write =
        !shares_segments_ && parts == 1 && spans_ <= kMostDecodesToCompare && step_.spans_are_independent();
    if (!tasks_write) {
      context_.for_rows(spans_, args_.rows / spans_ * args_.kv_heads * head_stride_, [&](int64_t span) {
        for (int64_t head = 0; head < args_.kv_heads; ++head) write(step_.spans[span], head);
      });
    }
    shares_segments_ ? run_by_segment() : run_by_head(parts, tasks_write);
  }

 private:
  static constexpr int64_t kSharedQueries = 32, kSpansAtOnce = 8, kMostDecodesToCompare = 32,
                           kQueryFloats = sizeof(Query) / sizeof(float);

  // A kept segment is its sums, and then its softmax and the sums' factor.
  int64_t kept_stride() const { return value_width_ + 16; }

  PagesOf<Format> pages_of(const Span& span, int64_t head, int64_t first_page = 0) const {
    return {storage_ + head * head_stride_, &step_.pages[span.first_page + first_page], width_, value_width_};
  }

  Result result(int64_t query, Softmax& so_far) const {
    return {args_.out + query * args_.value_size, so_far, args_.value_size};
  }
  float sink(int64_t query) const { return args_.sinks ? args_.sinks[query % args_.heads] : -kInfinity; }

  void write(const Span& span, int64_t head) const {
    const PagesOf<Format> pages = pages_of(span, head);
    const int64_t page = span.position / kPageTokens, lane = span.position % kPageTokens;
    // Free lanes are multiplied along with the rest and then masked; leftover subnormals would slow that down.
    if (lane == 0) std::fill_n(pages.keys(page), width_ * kPageTokens, typename Format::Stored{});
    for (int64_t token = 0; token < span.tokens; ++token) {
      const float* key = args_.key[span.row + token] + head * args_.head_size;
      const float* value = args_.value.data ? args_.value[span.row + token] + head * args_.value_size : nullptr;
      Format::write({key, value, args_.head_size, args_.value_size}, pages, page, lane + token);
    }
  }

  // Spans go in order, so that a thread mostly gets the rows that it has just computed. But a few of them go through
  // one head before the next, which keeps its pages in the cache.
  std::pair<int64_t, int64_t> span_and_head(int64_t task) const {
    const int64_t first = task / args_.kv_heads / kSpansAtOnce * kSpansAtOnce;
    const int64_t index = task - first * args_.kv_heads, count = std::min(kSpansAtOnce, spans_ - first);
    return {first + index % count, index / count};
  }

  void run_by_head(int64_t parts, bool tasks_write) {
    context_.for_tasks(spans_ * args_.kv_heads * parts, [&](int64_t task, int thread) {
      const auto [index, head] = span_and_head(task / parts);
      const Span& span = step_.spans[index];
      if (tasks_write) write(span, head);
      const int64_t rows = span.tokens * group_, tile_rows = even_tile_rows(rows), tiles = divide_up(rows, tile_rows);
      const int64_t top = tiles * (task % parts) / parts * tile_rows;
      const int64_t bottom = std::min(rows, tiles * (task % parts + 1) / parts * tile_rows);
      for_batches(span, head, top, bottom, thread, [&](const QueryBatch& batch) {
        Query *const first = batch.queries, *const last = first + batch.count;
        for (Query* query = first; query != last; ++query)
          result(query->index, query->so_far).start(sink(query->index));
        for (int64_t segment = 0; segment * segment_tokens_ < span.context; ++segment) {
          attend_segment(batch, segment, [&](Query& query, Softmax softmax, const float* sums, float factor) {
            result(query.index, query.so_far).merge(softmax, sums, factor);
          });
        }
        for (Query* query = first; query != last; ++query) result(query->index, query->so_far).finish();
      });
    });
  }

  void run_by_segment() {
    const auto kept = [&](int64_t query, int64_t segment) {
      return kept_ + (query * segments_ + segment) * kept_stride();
    };
    context_.for_tasks(spans_ * segments_ * args_.kv_heads, [&](int64_t task, int thread) {
      const int64_t head = task % args_.kv_heads, segment = task / args_.kv_heads % segments_;
      const Span& span = step_.spans[task / args_.kv_heads / segments_];
      for_batches(span, head, 0, span.tokens * group_, thread, [&](const QueryBatch& batch) {
        for (int64_t i = 0; i < batch.count; ++i) kept(batch.queries[i].index, segment)[value_width_ + 1] = 0;
        attend_segment(batch, segment, [&](Query& query, Softmax softmax, const float* sums, float factor) {
          float* tail = std::copy_n(sums, value_width_, kept(query.index, segment));
          tail[0] = softmax.peak;
          tail[1] = softmax.total;
          tail[2] = factor;
        });
      });
    });
    context_.for_rows(args_.rows * args_.heads, segments_ * value_width_, [&](int64_t query) {
      Softmax so_far;
      const Result merged = result(query, so_far);
      merged.start(sink(query));
      for (int64_t segment = 0; segment < segments_; ++segment) {
        const float *sums = kept(query, segment), *tail = sums + value_width_;
        if (tail[1] != 0) merged.merge({tail[0], tail[1]}, sums, tail[2]);
      }
      merged.finish();
    });
  }

  Query query(const Span& span, int64_t row, int64_t head, float factor) const {
    const int64_t position = span.position + row - span.row;
    const int64_t reach = args_.window ? args_.window : span.context;
    const int64_t chunk_begin = args_.chunk ? position - position % args_.chunk : 0;
    const int64_t chunk_end = args_.chunk ? std::min(span.context, chunk_begin + args_.chunk) : span.context;
    int64_t end = args_.causal ? position + 1 : std::min(chunk_end, position + reach);
    if (args_.lookahead) end = std::clamp(position + 1 + args_.lookahead[row], end, span.context);
    const int64_t bias_offset = head * (2 * args_.bias_reach + 1) + args_.bias_reach;
    const float* bias = args_.position_bias ? args_.position_bias + bias_offset : nullptr;
    return {row * args_.heads + head, std::max(chunk_begin, position + 1 - reach), end, position, bias, factor, {}};
  }

  // Calls body(batch) for a span's queries from `top` to `bottom`. They go token by token, and within each by head.
  template <typename Body>
  void for_batches(const Span& span, int64_t kv_head, int64_t top, int64_t bottom, int thread, const Body& body) const {
    const int64_t tile_rows = even_tile_rows(span.tokens * group_), most = QueryBatch::kMostTiles * tile_rows;
    float* own = scratch_ + thread * per_thread_;
    float *words = own + QueryBatch::kMostQueries * kQueryFloats, *scratch = words + QueryBatch::kMostQueries * width_;
    for (int64_t first = top; first < bottom; first += most) {
      const QueryBatch batch = {
          span, kv_head, std::min(most, bottom - first), tile_rows, reinterpret_cast<Query*>(own), words, scratch};
      prepare(batch, first);
      body(batch);
    }
  }

  __attribute__((noinline)) void prepare(const QueryBatch& batch, int64_t first) const {
    const Span& span = batch.span;
    const int64_t size = args_.head_size, steps = divide_up(size, Format::kValues);
    int64_t row = span.row + first / group_, member = first % group_;
    for (int64_t top = 0; top < batch.count; top += batch.tile_rows) {
      const int64_t height = std::min(batch.tile_rows, batch.count - top);
      for (int64_t i = 0; i < height; ++i) {
        const int64_t head = batch.kv_head * group_ + member;
        const float factor = Format::round_query(args_.query[row] + head * size, size, batch.scratch);
        batch.queries[top + i] = query(span, row, head, factor * static_cast<float>(args_.scale));
        float* words = batch.words + top * width_ + i;
        for (int64_t step = 0; step < steps; ++step) std::memcpy(words + step * height, batch.scratch + step, 4);
        if (++member == group_) {
          member = 0;
          ++row;
        }
      }
    }
  }

  // Calls take(query, softmax, sums, factor) for the queries that see the segment.
  template <typename Take>
  void attend_segment(const QueryBatch& batch, int64_t segment, const Take& take) const {
    for (int64_t top = 0; top < batch.count; top += batch.tile_rows) {
      const int64_t height = std::min(batch.tile_rows, batch.count - top);
      Query* queries = batch.queries + top;
      int64_t end = 0;
      for (int64_t i = 0; i < height; ++i) end = std::max(end, queries[i].end);
      end = std::min(end, (segment + 1) * segment_tokens_);
      const int64_t begin = std::max(queries[0].begin, segment * segment_tokens_), origin = begin - begin % kPageTokens;
      if (begin >= end) continue;
      const Partial partial =
          attend_rows(height, pages_of(batch.span, batch.kv_head, origin / kPageTokens),
                      {queries, batch.words + top * width_, origin, begin, end}, top == 0, batch.scratch);
      for (int64_t i = 0; i < height; ++i) {
        if (partial.softmaxes[i].total != 0)
          take(queries[i], partial.softmaxes[i], partial.sums + i * value_width_, partial.factors[i]);
      }
    }
  }

  __attribute__((noinline)) Partial attend_rows(int64_t height, const PagesOf<Format>& pages, const QueryTile& tile,
                                                bool fetches, float* scratch) const {
    Partial partial;
    with_tile_rows(height, [&](auto rows) {
      partial = attend_tile<decltype(rows)::value, Format>(args_, pages, tile, fetches, scratch);
    });
    return partial;
  }

  Context& context_;
  const AttentionArgs& args_;
  const int64_t width_, value_width_, head_stride_, group_;
  const StepPages step_;
  const int64_t spans_, segment_tokens_, segments_;
  const bool shares_segments_;
  const int64_t per_thread_;
  float *scratch_, *kept_;
  typename Format::Stored* storage_;
};

}  // namespace

// This file is compiled for each build that has any of them.
bool has_arithmetic([[maybe_unused]] Storage storage) {
#if defined(HOTSHOE_BFLOAT16)
  if (storage == Storage::kBFloat16Pairs) return true;
#endif
#if defined(HOTSHOE_AMX)
  if (storage == Storage::kAmxPairs) return true;
#endif
#if defined(__AVX2__)
  if (storage == Storage::kInt16Pairs) return true;
#endif
  return false;
}

void attention(Context& context, const AttentionArgs& args) {
  if (args.rows == 0) return;
  switch (args.cache_storage) {
    case Storage::kFloat32: return Attention<FloatPages<float>>(context, args).run();
    case Storage::kFloat16: return Attention<FloatPages<Float16>>(context, args).run();
#if defined(HOTSHOE_BFLOAT16)
    case Storage::kBFloat16Pairs: return Attention<BFloat16Pages>(context, args).run();
#endif
#if defined(__AVX2__)
    case Storage::kInt16Pairs: return Attention<Int16Pages>(context, args).run();
#endif
    default: throw std::invalid_argument("these kernels have no attention on such a cache");
  }
}

}  // namespace hotshoe
