// Paged and cacheless attention. New keys and values are first written to pages, and always read back from
// there. A score is one chain along the head, an output one chain along absolute positions, and a masked
// position adds an exact zero to it. So a token's result does not depend on how its prompt was chunked.

#include <algorithm>

#include "pages.h"
#include "tiles.h"
#include "vector_math.h"

namespace hotshoe {
namespace {

// A tile's rows are (token, head) pairs that read the same keys.
struct Query {
  const float* vector;
  float* out;
  int64_t begin, end;  // the positions that it sees
  float sink;          // minus infinity for none
  int64_t position;
  const float* bias;  // its head's position bias for a distance of 0, or null
};

// A tile's scores are kept as [page][row][kPageTokens].
template <int Height>
HOTSHOE_INLINE float* score_at(float* scores, int row, uint64_t position) {
  return scores + (position / kPageTokens * Height + row) * kPageTokens + position % kPageTokens;
}

template <typename Stored>
void write_span(const AttentionArgs& args, const Span& span, int64_t head, const HeadPages<Stored>& pages) {
  const int64_t size = args.head_size, page = span.position / kPageTokens;
  Stored *keys = pages.keys(page), *values = pages.values(page);
  // Free lanes are multiplied along with the rest and then masked; leftover subnormals would slow that down.
  if (span.position % kPageTokens == 0) std::fill_n(keys, size * kPageTokens, Stored{});
  for (int64_t token = 0; token < span.tokens; ++token) {
    const int64_t lane = span.position % kPageTokens + token;
    const float* key = args.key[span.row + token] + head * size;
    for (int64_t i = 0; i < size; i += kLanes) {
      Stored converted[kLanes];
      store(converted, load(key + i, size - i));
      for (int64_t j = 0; j < std::min<int64_t>(kLanes, size - i); ++j) {
        keys[(i + j) * kPageTokens + lane] = converted[j];
      }
    }
    if (!args.value.data) continue;
    const float* value = args.value[span.row + token] + head * args.value_size;
    for (int64_t i = 0; i < args.value_size; i += kLanes) {
      store(values + lane * pages.value_width + i, load(value + i, args.value_size - i));
    }
  }
}

// Scores the positions from `begin` to `end`, which are whole pages. `queries` is [head size][Height].
template <int Height, typename Stored>
__attribute__((noinline)) void score(const AttentionArgs& args, const HeadPages<Stored>& pages, const float* queries,
                                     int64_t begin, int64_t end, float* scores) {
  const int64_t size = args.head_size, last = end - kLanes;
  const auto keys_at = [&](int64_t position) { return pages.keys(position / kPageTokens) + position % kPageTokens; };
  for (int64_t first = begin; first < end; first += 2 * kLanes) {
    const int64_t second = std::min(first + kLanes, last);  // an odd vector at the end is simply done twice
    const Stored* keys[2] = {keys_at(first), keys_at(second)};
    const Stored* ahead[2] = {keys_at(std::min(first + 2 * kPageTokens, last)),
                              keys_at(std::min(second + 2 * kPageTokens, last))};
    Vec sums[Height][2] = {};
    for (int64_t i = 0; i < size; ++i) {
      // A decode waits on memory, and the processor cannot guess where the next page lies.
      if constexpr (2 * Height <= kTileRows) {
        HOTSHOE_UNROLL
        for (int half = 0; half < (kLanes == kPageTokens ? 2 : 1); ++half) {
          __builtin_prefetch(ahead[half] + i * kPageTokens);
          __builtin_prefetch(keys[half] + (pages.width + i) * kPageTokens, 0, 2);
        }
      }
      const Vec low = load(keys[0] + i * kPageTokens), high = load(keys[1] + i * kPageTokens);
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row) {
        const Vec query = splat(queries[i * Height + row]);
        sums[row][0] = multiply_add(query, low, sums[row][0]);
        sums[row][1] = multiply_add(query, high, sums[row][1]);
      }
    }
    const Vec scale = splat(args.scale);
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) {
      store(score_at<Height>(scores, row, first), sums[row][0] * scale);
      store(score_at<Height>(scores, row, second), sums[row][1] * scale);
    }
  }
}

// Adds to each score the bias for its distance. Keys beyond the reach take the nearest one.
template <int Height>
void add_position_bias(float* scores, const Query* queries, int64_t begin, int64_t end, int64_t reach) {
  for (int row = 0; row < Height; ++row) {
    const float* bias = queries[row].bias;
    for (int64_t key = begin; key < end; key += kLanes) {
      const int64_t first = key - queries[row].position, last = first + kLanes - 1;
      Vec terms;
      if (first >= -reach && last <= reach) {
        terms = load(bias + first);
      } else if (last <= -reach || first >= reach) {
        terms = splat(bias[std::clamp(first, -reach, reach)]);
      } else {
        for (int lane = 0; lane < kLanes; ++lane) terms[lane] = bias[std::clamp(first + lane, -reach, reach)];
      }
      float* at = score_at<Height>(scores, row, key);
      store(at, load(at) + terms);
    }
  }
}

// Turns a tile's scores into unnormalised weights, and gives each row's sum.
template <int Height>
__attribute__((noinline)) void weigh(float* scores, const Query* queries, int64_t begin, int64_t end, float soft_cap,
                                     float* totals) {
  const auto update = [&](const auto& change) {
    for (float* page = scores + begin * Height; page != scores + end * Height; page += kPageTokens * Height) {
      for (int lane = 0; lane < kPageTokens; lane += kLanes) {
        HOTSHOE_UNROLL
        for (int row = 0; row < Height; ++row) change(page + row * kPageTokens + lane, row);
      }
    }
  };
  if (soft_cap != 0) {
    for (int64_t i = begin * Height; i < end * Height; i += kLanes)
      store(scores + i, tanh(load(scores + i) / soft_cap) * soft_cap);
  }
  for (int row = 0; row < Height; ++row) {
    for (int64_t i = begin; i < queries[row].begin; ++i) *score_at<Height>(scores, row, i) = -kInfinity;
    for (int64_t i = queries[row].end; i < end; ++i) *score_at<Height>(scores, row, i) = -kInfinity;
  }

  Vec peaks[Height], sums[Height] = {};
  std::fill_n(peaks, Height, splat(-kInfinity));
  update([&](float* at, int row) { peaks[row] = at_least(peaks[row], load(at)); });
  for (int row = 0; row < Height; ++row) peaks[row] = splat(std::max(lane_max(peaks[row]), queries[row].sink));
  update([&](float* at, int row) {
    const Vec weight = bounded_exp(load(at) - peaks[row]);
    store(at, weight);
    sums[row] += weight;
  });
  for (int row = 0; row < Height; ++row)
    totals[row] = lane_sum(sums[row]) + bounded_exp(queries[row].sink - peaks[row])[0];
}

// Sums the weighted values from `begin` to `end`. It reads no position outside them, where leftovers lie.
template <int Height, typename Stored>
__attribute__((noinline)) void mix(const HeadPages<Stored>& pages, float* weights, int64_t begin, int64_t end,
                                   int64_t size, float* mixed) {
  const int64_t width = pages.value_width, last = round_up(size, kLanes) - kLanes;
  for (int64_t first = 0; first < size; first += 2 * kLanes) {
    const int64_t second = std::min(first + kLanes, last);
    Vec sums[Height][2] = {};
    for (int64_t position = begin; position < end;) {
      const int64_t lane = position % kPageTokens, page_end = std::min(end, position - lane + kPageTokens);
      const Stored* value = pages.values(position / kPageTokens) + lane * width;
      const float* weight = score_at<Height>(weights, 0, position);
      do {
        const Vec low = load(value + first), high = load(value + second);
        HOTSHOE_UNROLL
        for (int row = 0; row < Height; ++row) {
          const Vec factor = splat(weight[row * kPageTokens]);
          sums[row][0] = multiply_add(factor, low, sums[row][0]);
          sums[row][1] = multiply_add(factor, high, sums[row][1]);
        }
        value += width;
        ++weight;
      } while (++position < page_end);
    }
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) {
      store(mixed + row * width + first, sums[row][0]);
      store(mixed + row * width + second, sums[row][1]);
    }
  }
}

// The same for latent pages, whose vectors span tokens: each lane is a chain of its own, and the lanes are added last.
template <int Height, typename Stored>
__attribute__((noinline)) void mix_latent(const HeadPages<Stored>& pages, float* weights, int64_t begin, int64_t end,
                                          int64_t size, float* mixed) {
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int64_t first = 0; first < size; first += 2) {
    const int64_t second = std::min(first + 1, size - 1);
    Vec sums[Height][2] = {};
    const auto add = [&](int64_t position, auto is_ragged) __attribute__((always_inline)) {
      const Stored* keys = pages.keys(position / kPageTokens) + position % kPageTokens;
      Vec low = load(keys + first * kPageTokens), high = load(keys + second * kPageTokens);
      if constexpr (is_ragged) {
        const Ints positions = lanes + static_cast<int32_t>(position);
        const Ints inside = (positions >= static_cast<int32_t>(begin)) & (positions < static_cast<int32_t>(end));
        low = inside ? low : Vec{};
        high = inside ? high : Vec{};
      }
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row) {
        const Vec factors = load(score_at<Height>(weights, row, position));
        sums[row][0] = multiply_add(factors, low, sums[row][0]);
        sums[row][1] = multiply_add(factors, high, sums[row][1]);
      }
    };
    uint64_t position = begin - begin % kLanes;
    add(position, std::true_type{});
    for (position += kLanes; position + kLanes <= static_cast<uint64_t>(end); position += kLanes)
      add(position, std::false_type{});
    if (position < static_cast<uint64_t>(end)) add(position, std::true_type{});
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) {
      mixed[row * pages.value_width + first] = lane_sum(sums[row][0]);
      mixed[row * pages.value_width + second] = lane_sum(sums[row][1]);
    }
  }
}

template <int Height, typename Stored>
void attend_tile(const AttentionArgs& args, const HeadPages<Stored>& pages, const Query* queries, float* scratch) {
  const int64_t size = args.head_size, begin = queries[0].begin;
  int64_t end = 0;
  for (int row = 0; row < Height; ++row) end = std::max(end, queries[row].end);
  const int64_t page_begin = begin - begin % kPageTokens, page_end = round_up(end, kPageTokens);
  float *vectors = scratch, *scores = scratch + Height * pages.width;
  for (int row = 0; row < Height; ++row) {
    for (int64_t i = 0; i < size; ++i) vectors[i * Height + row] = queries[row].vector[i];
  }
  score<Height>(args, pages, vectors, page_begin, page_end, scores);
  if (args.position_bias) add_position_bias<Height>(scores, queries, page_begin, page_end, args.bias_reach);
  float totals[Height];
  weigh<Height>(scores, queries, page_begin, page_end, args.soft_cap, totals);
  const auto mix_values = args.value.data ? mix<Height, Stored> : mix_latent<Height, Stored>;
  mix_values(pages, scores, begin, end, args.value_size, vectors);
  for (int row = 0; row < Height; ++row) {
    for (int64_t i = 0; i < args.value_size; i += kLanes) {
      store(queries[row].out + i, load(vectors + row * pages.value_width + i) / totals[row], args.value_size - i);
    }
  }
}

template <typename Stored>
void attend_span(const AttentionArgs& args, const Span& span, int64_t kv_head, const HeadPages<Stored>& pages,
                 Part tiles, float* scratch) {
  const int64_t group = args.heads / args.kv_heads, rows = span.tokens * group, tile_rows = even_tile_rows(rows);
  const int64_t reach = args.window ? args.window : span.context;
  for (int64_t top = tiles.index * tile_rows; top < rows; top += tiles.count * tile_rows) {
    const int64_t height = std::min(tile_rows, rows - top);
    Query queries[kTileRows];
    for (int64_t i = 0; i < height; ++i) {
      const int64_t token = (top + i) / group, head = kv_head * group + (top + i) % group;
      const int64_t row = span.row + token, position = span.position + token;
      const int64_t chunk_begin = args.chunk ? position - position % args.chunk : 0;
      const int64_t chunk_end = args.chunk ? std::min(span.context, chunk_begin + args.chunk) : span.context;
      int64_t end = args.causal ? position + 1 : std::min(chunk_end, position + reach);
      if (args.lookahead) end = std::clamp(position + 1 + args.lookahead[row], end, span.context);
      const int64_t bias_offset = head * (2 * args.bias_reach + 1) + args.bias_reach;
      queries[i] = {args.query[row] + head * args.head_size,
                    args.out + (row * args.heads + head) * args.value_size,
                    std::max(chunk_begin, position + 1 - reach),
                    end,
                    args.sinks ? args.sinks[head] : -kInfinity,
                    position,
                    args.position_bias ? args.position_bias + bias_offset : nullptr};
    }
    with_tile_rows(height, [&](auto tile) { attend_tile<decltype(tile)::value>(args, pages, queries, scratch); });
  }
}

template <typename Stored>
void attend(Context& context, const AttentionArgs& args) {
  const int64_t width = round_up(args.head_size, kPageTokens), value_width = round_up(args.value_size, kPageTokens);
  const int64_t head_stride = (width + (args.value.data ? value_width : 0)) * kPageTokens;
  const int64_t page_stride = args.kv_heads * head_stride;
  const StepPages step(args, page_stride);
  const int64_t spans = step.spans.size();
  int64_t longest = 0;
  for (const Span& span : step.spans) longest = std::max(longest, span.context);

  const int64_t per_thread = kTileRows * (width + round_up(longest, kPageTokens));
  const int64_t own_pages = args.cache ? 0 : step.pages.size() * page_stride;
  float* scratch = context.scratch(context.threads() * per_thread + own_pages);
  auto* storage = static_cast<Stored*>(args.cache ? args.cache : scratch + context.threads() * per_thread);
  const auto pages_of = [&](const Span& span, int64_t head) {
    return HeadPages<Stored>{storage + head * head_stride, &step.pages[span.first_page], width, value_width};
  };

  context.for_rows(spans, args.rows / spans * page_stride, [&](int64_t index) {
    const Span& span = step.spans[index];
    for (int64_t head = 0; head < args.kv_heads; ++head) write_span(args, span, head, pages_of(span, head));
  });
  // A lone decode with one key head still has work for several threads, in its many query heads.
  const int64_t tiles = divide_up(args.heads / args.kv_heads, kTileRows);
  const int64_t parts = std::min(tiles, divide_up(context.threads(), spans * args.kv_heads));
  // One head at a time keeps its pages in the cache; late spans go first because they take longest.
  context.for_tasks(spans * args.kv_heads * parts, [&](int64_t task, int thread) {
    const int64_t head = task / parts / spans;
    const Span& span = step.spans[spans - 1 - task / parts % spans];
    attend_span(args, span, head, pages_of(span, head), {task % parts, parts}, scratch + thread * per_thread);
  });
}

}  // namespace

void attention(Context& context, const AttentionArgs& args) {
  if (args.rows == 0) return;
  if (!args.cache || args.cache_storage == Storage::kFloat32) return attend<float>(context, args);
  if (args.cache_storage == Storage::kFloat16) return attend<Float16>(context, args);
  throw std::invalid_argument("the cache must be float32 or float16");
}

}  // namespace hotshoe
