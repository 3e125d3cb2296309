// Attention for a register tile of queries, over one segment of their sequence.

#pragma once

#include <algorithm>

#include "page_formats.h"
#include "vector_math.h"

namespace hotshoe {

constexpr float kLowest = std::numeric_limits<float>::lowest();

// A tile's rows are (token, head) pairs that read the same keys.
struct alignas(64) Query {
  int64_t index;       // row * heads + head
  int64_t begin, end;  // the positions that it sees
  int64_t position;
  const float* bias;  // its head's position bias for a distance of 0, or null
  float factor;       // for its scores
  Softmax so_far;     // over the segments that are merged
};

// Some queries, and the stretch of one segment that any of them sees. Its pages and scores count from `origin`.
struct QueryTile {
  const Query* queries;
  const float* words;  // the queries as the format rounds them: [step][row]
  int64_t origin, begin, end;
};

// A tile's scores are kept as [page][row][kPageTokens].
template <int Height>
HOTSHOE_INLINE float* score_at(float* scores, int row, uint64_t position) {
  return scores + (position / kPageTokens * Height + row) * kPageTokens + position % kPageTokens;
}

HOTSHOE_INLINE Ints lane_numbers() {
  Ints lanes = {};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

template <typename Format>
using PagesOf = HeadPages<typename Format::Stored>;

// Scores the positions up to `end`, which are whole pages.
template <int Height, typename Format, bool Fetches>
__attribute__((noinline)) void score(const PagesOf<Format>& pages, int64_t size, const QueryTile& tile, int64_t end,
                                     float* scores) {
  const float* const words = tile.words;
  const Query* const queries = tile.queries;
  constexpr int kValues = Format::kValues, kLine = kValues * kPageTokens;
  const int64_t steps = divide_up(size, kValues), last = end - kLanes;
  const auto keys_at = [&](uint64_t position) {
    return pages.keys(position / kPageTokens) + position % kPageTokens * kValues;
  };
  for (int64_t first = 0; first < end; first += 2 * kLanes) {
    const int64_t second = std::min(first + kLanes, last);  // an odd vector at the end is simply done twice
    const typename Format::Stored* keys[2] = {keys_at(first), keys_at(second)};
    const typename Format::Stored* ahead[2] = {keys_at(std::min(first + 2 * kPageTokens, last)),
                                               keys_at(std::min(second + 2 * kPageTokens, last))};
    typename Format::Sums sums[Height][2] = {};
    for (int64_t i = 0; i < steps; ++i) {
      // A segment's first tile waits on memory, and the processor cannot guess where the next page lies.
      if constexpr (Fetches) {
        HOTSHOE_UNROLL
        for (int half = 0; half < (kLanes == kPageTokens ? 2 : 1); ++half) {
          __builtin_prefetch(ahead[half] + i * kLine);
          __builtin_prefetch(keys[half] + pages.width * kPageTokens + i * kLine, 0, 2);
        }
      }
      const auto low = Format::operand(keys[0] + i * kLine), high = Format::operand(keys[1] + i * kLine);
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row) {
        sums[row][0] = Format::add(sums[row][0], low, words + i * Height + row);
        sums[row][1] = Format::add(sums[row][1], high, words + i * Height + row);
      }
    }
    HOTSHOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto scales = Format::key_scales(keys[half]);
      float* at = score_at<Height>(scores, 0, half ? second : first);
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row)
        store(at + row * kPageTokens, to_floats(sums[row][half]) * scales * queries[row].factor);
    }
  }
}

// Adds to each score the bias for its distance. Keys beyond the reach take the nearest one.
template <int Height>
void add_position_bias(float* scores, const QueryTile& tile, int64_t end, int64_t reach) {
  for (int row = 0; row < Height; ++row) {
    const float* bias = tile.queries[row].bias;
    for (int64_t key = 0; key < end; key += kLanes) {
      const int64_t first = tile.origin + key - tile.queries[row].position, last = first + kLanes - 1;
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

// Caps a tile's scores, masks those that a row does not see, and finds each row's highest.
template <int Height>
__attribute__((noinline)) void find_peaks(float* scores, const QueryTile& tile, int64_t end, float soft_cap,
                                          Softmax* softmaxes) {
  if (soft_cap != 0) {
    for (int64_t i = 0; i < end * Height; i += kLanes) store(scores + i, tanh(load(scores + i) / soft_cap) * soft_cap);
  }
  const Ints lanes = lane_numbers();
  for (int row = 0; row < Height; ++row) {
    const int32_t first = std::clamp<int64_t>(tile.queries[row].begin - tile.origin, 0, end);
    const int32_t last = std::clamp<int64_t>(tile.queries[row].end - tile.origin, 0, end);
    const auto mask = [&](int32_t position) {
      float* at = score_at<Height>(scores, row, position);
      store(at, (lanes + position >= first) & (lanes + position < last) ? load(at) : splat(-kInfinity));
    };
    for (int32_t position = 0; position < first; position += kLanes) mask(position);
    for (int32_t position = last - last % kLanes; position < end; position += kLanes) mask(position);
  }

  Vec peaks[Height];
  std::fill_n(peaks, Height, splat(kLowest));
  for_scores<Height>(scores, end, [&](float* at, int row, int64_t) { peaks[row] = at_least(peaks[row], load(at)); });
  for (int row = 0; row < Height; ++row) softmaxes[row].peak = lane_max(peaks[row]);
}

// Sums the weighted values from `begin` to `end`. It reads no step outside them, where leftovers lie.
template <int Height, typename Format>
__attribute__((noinline)) void mix(const PagesOf<Format>& pages, float* weights, uint64_t begin, uint64_t end,
                                   int64_t size, float* mixed) {
  constexpr int kValues = Format::kValues;
  const int64_t width = pages.value_width, last = round_up(size, kLanes) - kLanes;
  for (int64_t first = 0; first < size; first += 2 * kLanes) {
    const int64_t second = std::min(first + kLanes, last);
    typename Format::Sums sums[Height][2] = {};
    for (uint64_t position = begin - begin % kValues; position < end;) {
      const uint64_t lane = position % kPageTokens, page_end = std::min(end, position - lane + kPageTokens);
      const typename Format::Stored* value = pages.values(position / kPageTokens) + lane * width;
      const float* weight = score_at<Height>(weights, 0, position - lane) + lane / kValues;
      do {
        const auto low = Format::operand(value + first * kValues), high = Format::operand(value + second * kValues);
        HOTSHOE_UNROLL
        for (int row = 0; row < Height; ++row) {
          sums[row][0] = Format::add(sums[row][0], low, weight + row * kPageTokens);
          sums[row][1] = Format::add(sums[row][1], high, weight + row * kPageTokens);
        }
        value += width * kValues;
        ++weight;
      } while ((position += kValues) < page_end);
    }
    HOTSHOE_UNROLL
    for (int row = 0; row < Height; ++row) {
      store(mixed + row * width + first, to_floats(sums[row][0]));
      store(mixed + row * width + second, to_floats(sums[row][1]));
    }
  }
}

// The same for latent pages, whose vectors span tokens: each lane is a chain of its own, and the lanes are added last.
template <int Height, typename Stored>
__attribute__((noinline)) void mix_latent(const HeadPages<Stored>& pages, float* weights, int64_t begin, int64_t end,
                                          int64_t size, float* mixed) {
  const Ints lanes = lane_numbers();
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

// What one segment gives a tile's rows.
struct Partial {
  Softmax softmaxes[kTileRows];
  float factors[kTileRows];  // for the sums
  const float* sums;         // [row][value width]
};

// `scratch` has room for the sums, and then for Height + 1 rows of scores.
template <int Height, typename Format>
Partial attend_tile(const AttentionArgs& args, const PagesOf<Format>& pages, const QueryTile& tile, bool fetches,
                    float* scratch) {
  const int64_t begin = tile.begin - tile.origin, end = tile.end - tile.origin, page_end = round_up(end, kPageTokens);
  float *sums = scratch, *scores = sums + Height * pages.value_width;
  Partial partial;
  const auto score_keys = fetches ? score<Height, Format, true> : score<Height, Format, false>;
  score_keys(pages, args.head_size, tile, page_end, scores);
  if (args.position_bias) add_position_bias<Height>(scores, tile, page_end, args.bias_reach);
  find_peaks<Height>(scores, tile, page_end, args.soft_cap, partial.softmaxes);
  Format::template weigh<Height>(pages, scores, page_end, partial.softmaxes, partial.factors);
  if constexpr (Format::kValues == 1) {
    if (!args.value.data) mix_latent<Height>(pages, scores, begin, end, args.value_size, sums);
  }
  if (args.value.data) mix<Height, Format>(pages, scores, begin, end, args.value_size, sums);
  partial.sums = sums;
  return partial;
}

}  // namespace hotshoe
