// How attention rounds keys, values, queries and weights, in each kind of arithmetic. pages.h has the layout.
//
// A format is a dot step (dot_steps.h) with these beside it:
//   write(...)           puts one token's key and value into its page;
//   round_query(...)     gives a query as the step's words, and returns what its scores must be multiplied by;
//   key_scales(keys)     is what a vector of tokens' scores must be multiplied by;
//   weigh(...)           turns a tile's scores into the step's words for their weights, in place. It gives each row's
//                        total weight, and what its sums must be multiplied by.

#pragma once

#include <cmath>

#include "dot_steps.h"
#include "pages.h"
#include "vector_math.h"

namespace hotshoe {

// One token's key and value for one head. A latent page has no value.
struct Token {
  const float *key, *value;
  int64_t key_size, value_size;
};

// A softmax over some positions: their highest score, and the sum of their weights if that one's is 1.
struct Softmax {
  float peak, total;
};

// Calls body(at, position) for each vector of one row's scores.
template <int Height, typename Body>
HOTSHOE_INLINE void for_row_scores(float* scores, int row, int64_t positions, const Body& body) {
  for (int64_t page = 0; page < positions; page += kPageTokens) {
    HOTSHOE_UNROLL
    for (int lane = 0; lane < kPageTokens; lane += kLanes)
      body(scores + page * Height + row * kPageTokens + lane, page + lane);
  }
}

// Calls body(at, row, position) for each vector of a tile's scores, which are kept as [page][row][kPageTokens].
template <int Height, typename Body>
HOTSHOE_INLINE void for_scores(float* scores, int64_t positions, const Body& body) {
  for (int64_t page = 0; page < positions; page += kPageTokens) {
    for (int lane = 0; lane < kPageTokens; lane += kLanes) {
      HOTSHOE_UNROLL
      for (int row = 0; row < Height; ++row) body(scores + page * Height + row * kPageTokens + lane, row, page + lane);
    }
  }
}

template <typename Stored>
struct FloatPages : FloatStep<Stored> {
  static void write(const Token& token, const HeadPages<Stored>& pages, int64_t page, int64_t lane) {
    Stored *keys = pages.keys(page) + lane, *values = pages.values(page) + lane * pages.value_width;
    for_vectors(token.key_size, [&](int64_t i, int64_t count) {
      Stored converted[kLanes];
      store(converted, load(token.key + i, count));
      for (int64_t j = 0; j < count; ++j) keys[(i + j) * kPageTokens] = converted[j];
    });
    if (!token.value) return;
    for_vectors(token.value_size, [&](int64_t i, int64_t count) { store(values + i, load(token.value + i, count)); });
  }

  static float round_query(const float* query, int64_t size, float* words) {
    std::copy_n(query, size, words);
    return 1;
  }

  HOTSHOE_INLINE static float key_scales(const Stored*) { return 1; }

  template <int Height>
  static void weigh(const HeadPages<Stored>&, float* scores, int64_t positions, Softmax* softmaxes, float* factors) {
    for (int row = 0; row < Height; ++row) {
      Vec total = {};
      for_row_scores<Height>(scores, row, positions, [&, peak = softmaxes[row].peak](float* at, int64_t) {
        const Vec weight = bounded_exp(load(at) - peak);
        store(at, weight);
        total += weight;
      });
      softmaxes[row].total = lane_sum(total);
      factors[row] = 1;
    }
  }
};

// Keys are [width / 2][kPageTokens][2], and values [kPageTokens / 2][width][2].
template <typename Step>
struct PairPages : Step {
  static void write_scaled(const Token& token, const HeadPages<uint16_t>& pages, int64_t page, int64_t lane,
                           float key_factor, float value_factor) {
    uint16_t *keys = pages.keys(page) + 2 * lane, *values = pages.values(page) + (lane & ~1) * pages.value_width;
    for_vectors(token.key_size, [&](int64_t i, int64_t count) {
      uint16_t halves[kLanes];
      store(halves, to_halves(Step::round(load(token.key + i, count) * key_factor)));
      for (int j = 0; j < kLanes; j += 2) std::memcpy(keys + (i + j) * kPageTokens, halves + j, 4);
    });
    for_vectors(token.value_size, [&](int64_t i, int64_t count) {
      // The first of two tokens clears its partner's half, which is multiplied too.
      Bits pairs = Step::round(load(token.value + i, count) * value_factor);
      if (lane % 2) pairs = pairs << 16 | (read<Bits>(values + 2 * i) & 0xffff);
      std::memcpy(values + 2 * i, &pairs, sizeof(pairs));
    });
  }

  static void round_scaled(const float* query, int64_t size, float factor, float* words) {
    for_vectors(size, [&](int64_t i, int64_t count) {
      store(words + i / 2, to_halves(Step::round(load(query + i, count) * factor)));
    });
  }

  // A page's weights for one row move to the first half of their place.
  HOTSHOE_INLINE static void store_weights(float* at, uint64_t position, Bits rounded) {
    store(at - position % kPageTokens / 2, to_halves(rounded));
  }
};

#if defined(HOTSHOE_BFLOAT16)
struct BFloat16Pages : PairPages<BFloat16Step> {
  static void write(const Token& token, const HeadPages<Stored>& pages, int64_t page, int64_t lane) {
    write_scaled(token, pages, page, lane, 1, 1);
  }

  static float round_query(const float* query, int64_t size, float* words) {
    round_scaled(query, size, 1, words);
    return 1;
  }

  HOTSHOE_INLINE static float key_scales(const Stored*) { return 1; }

  template <int Height>
  static void weigh(const HeadPages<Stored>&, float* scores, int64_t positions, Softmax* softmaxes, float* factors) {
    for (int row = 0; row < Height; ++row) {
      Vec total = {};
      for_row_scores<Height>(scores, row, positions, [&, peak = softmaxes[row].peak](float* at, int64_t position) {
        const Vec weight = rough_exp(load(at) - peak);
        store_weights(at, position, (bit_cast<Bits>(weight) + 0x8000) >> 16);  // a NaN is kept by the total
        total += weight;
      });
      softmaxes[row].total = lane_sum(total);
      factors[row] = 1;
    }
  }
};
#endif

#if defined(__AVX2__)
// Each key, value and query has a scale of its own, and so has each row of weights. Keys and queries are scaled by
// their length, so no score overflows. Values keep 12 bits, and a row of weights adds up to less than 2^19.
//
// A key's and a value's scales are powers of two. Their exponents take the place of the last four bits of the key's
// first four numbers, which leaves those as exact as float16, and a page as large as in float16.
struct Int16Pages : PairPages<Int16Step> {
  static void write(const Token& token, const HeadPages<Stored>& pages, int64_t page, int64_t lane) {
    const float value_peak = peak_of(token.value, token.value_size);
    const uint32_t exponents[2] = {exponent_above(length_of(token.key, token.key_size) / kLongest),
                                   exponent_above(value_peak / 4096)};
    write_scaled(token, pages, page, lane, 1 / bit_cast<float>(exponents[0] << 23),
                 1 / bit_cast<float>(exponents[1] << 23));
    for (int i = 0; i < 4; ++i) {
      uint16_t& number = pages.keys(page)[i / 2 * 2 * kPageTokens + 2 * lane + i % 2];
      const int digit = exponents[i / 2] >> i % 2 * 4 & 15;
      number = ((number - digit + 8) & ~15) + digit;  // the nearest that ends in it
    }
  }

  static float round_query(const float* query, int64_t size, float* words) {
    const float scale = std::max(length_of(query, size) / kLongest, kLeastScale);
    round_scaled(query, size, 1 / scale, words);
    return scale + (scale - scale);
  }

  HOTSHOE_INLINE static Vec key_scales(const Stored* keys) {
    const Bits words = read<Bits>(keys);
    const Vec scales = bit_cast<Vec>((words << 23 & 15 << 23) | (words << 11 & 15 << 27));
    return scales + (scales - scales);  // infinity stands for NaN
  }

  template <int Height>
  static void weigh(const HeadPages<Stored>& pages, float* scores, int64_t positions, Softmax* softmaxes,
                    float* factors) {
    float* value_scales = scores + Height * positions;
    for (int64_t position = 0; position < positions; position += kLanes) {
      const Stored* keys = pages.keys(position / kPageTokens) + 2 * (kPageTokens + position % kPageTokens);
      store(value_scales + position, key_scales(keys));
    }
    float inverses[Height];
    for (int row = 0; row < Height; ++row) {
      Vec total = {}, sum = {}, highest = {};
      for_row_scores<Height>(scores, row, positions, [&, peak = softmaxes[row].peak](float* at, int64_t position) {
        const Vec weight = rough_exp(load(at) - peak), scaled = weight * load(value_scales + position);
        store(at, scaled);
        total += weight;
        sum += scaled;
        highest = at_least(highest, scaled);
      });
      softmaxes[row].total = lane_sum(total);
      factors[row] = std::max({lane_sum(sum) * (1 / 500000.0f), lane_max(highest) * (1 / kLongest), 0x1p-120f});
      inverses[row] = 1 / factors[row];
    }
    for_scores<Height>(scores, positions, [&](float* at, int row, int64_t position) {
      store_weights(at, position, bit_cast<Bits>(multiply_add(load(at), splat(inverses[row]), splat(0x1.8p23f))));
    });
  }

 private:
  static constexpr float kLongest = 32000, kLeastScale = 0x1p-60f;

  static float length_of(const float* x, int64_t size) {
    Vec squares = {};
    for_vectors(size, [&](int64_t i, int64_t n) { squares = multiply_add(load(x + i, n), load(x + i, n), squares); });
    return std::sqrt(lane_sum(squares));
  }

  // Of the next power of two, with float32's bias. It is infinity's for infinity and NaN.
  static uint32_t exponent_above(float value) {
    return std::min(255u, (bit_cast<uint32_t>(std::max(value, kLeastScale)) >> 23) + 1);
  }
};
#endif

}  // namespace hotshoe
