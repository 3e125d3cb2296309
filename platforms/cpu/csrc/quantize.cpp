// Rounding weights to 8 or 4 bits as a model loads. It gives the bits of `Ops.round_groups`, which says how.

#include <cmath>

#include "context.h"
#include "integer_simd.h"
#include "panels.h"

namespace hotshoe {
namespace {

constexpr int kGroup = 32, kVectors = kGroup / kLanes;
constexpr int kUnit = 4096, kUnits = 2 * kUnit + 1;

HOTSHOE_INLINE Vec load_weights(const float* source) { return load(source); }
HOTSHOE_INLINE Vec load_weights(const Float16* source) { return load(source); }
HOTSHOE_INLINE Vec load_weights(const BFloat16* source) {
  return bit_cast<Vec>(__builtin_convertvector(read<Halves>(source), Bits) << 16);
}

HOTSHOE_INLINE Vec to_whole(Vec value) { return value + 0x1.8p23f - 0x1.8p23f; }

struct EightBits {
  HOTSHOE_INLINE Vec nearest(Vec value) const { return to_whole(at_most(at_least(value, splat(-128)), splat(127))); }

  HOTSHOE_INLINE void write(uint8_t* out, int64_t first, Vec value) const {
    const NarrowBytes bytes = to_bytes(__builtin_convertvector(nearest(value == value ? value : Vec{}), Ints));
    std::memcpy(out + first, &bytes, kLanes);
  }
};

class FourBits {
 public:
  explicit FourBits(const float* levels) : levels_(read<FloatTable>(levels)) {
    for (int i = 0; i < 15; ++i) midpoints_[i] = (levels[i] + levels[i + 1]) / 2;
  }

  HOTSHOE_INLINE Vec nearest(Vec value) const { return look_up(levels_, code(value)); }

  HOTSHOE_INLINE void write(uint8_t* out, int64_t first, Vec value) const {
    const NarrowBytes codes = to_bytes(code(value));
    for (int i = 0; i < kLanes; i += 2) out[(first + i) / 2] = codes[i] | codes[i + 1] << 4;
  }

 private:
  HOTSHOE_INLINE Ints code(Vec value) const {
    Ints below = {};
    HOTSHOE_UNROLL
    for (const float midpoint : midpoints_) below -= value > midpoint;
    return below;
  }

  FloatTable levels_;
  float midpoints_[15];
};

// The level that each unit is rounded to at each peak, as [peaks / kLanes][kUnits][kLanes].
template <typename Grid>
const uint8_t* levels_of_units(Context& context, const QuantizeArgs& args, const Grid& grid) {
  float* table = context.scratch(divide_up(args.peak_count, kLanes) * kUnits * kLanes / sizeof(float));
  auto* next = reinterpret_cast<NarrowBytes*>(table);
  for_vectors(args.peak_count, [&](int64_t first, int64_t count) {
    const Vec factors = load(args.peaks + first, count) / kUnit;
    for (float unit = -kUnit; unit <= kUnit; ++unit)
      *next++ = to_bytes(__builtin_convertvector(grid.nearest(factors * unit), Ints));
  });
  return reinterpret_cast<const uint8_t*>(table);
}

// Each lane tries one of the peaks.
HOTSHOE_INLINE float best_scale(const QuantizeArgs& args, const uint8_t* table, const Vec (&units)[kVectors],
                                float peak) {
  int32_t places[kGroup];
  for (int i = 0; i < kVectors; ++i) {
    const Ints place = __builtin_convertvector(units[i] == units[i] ? units[i] : Vec{}, Ints) + kUnit;
    std::memcpy(places + i * kLanes, &place, sizeof(place));
  }
  double least = INFINITY;
  float best = NAN;
  for (int64_t first = 0; first < args.peak_count; first += kLanes, table += kUnits * kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, args.peak_count - first);
    Vec products = {}, squares = {};
    for (int i = 0; i < kVectors; ++i) {
      Vec some_products = {}, some_squares = {};
      HOTSHOE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const Vec levels = __builtin_convertvector(load_signed(table + places[i * kLanes + lane] * kLanes), Vec);
        some_products = multiply_add(levels, splat(reinterpret_cast<const float*>(units + i)[lane]), some_products);
        some_squares = multiply_add(levels, levels, some_squares);
      }
      products += some_products;
      squares += some_squares;
    }
    const Vec scales = bit_cast<Vec>(to_bfloat16(products / at_least(squares, splat(1)) * (peak / kUnit)));
    const Vec fitted = scales / peak * kUnit;
    for (int lane = 0; lane < count; ++lane) {
      const double fit = fitted[lane], error = fit * (fit * squares[lane] - 2.0 * products[lane]);
      best = error < least ? scales[lane] : best;
      least = std::min(least, error);
    }
  }
  return best == 0 ? 1 : best;
}

template <typename Weight, typename Grid>
void round_group(const QuantizeArgs& args, const Weight* weights, const Grid& grid, const uint8_t* table,
                 int64_t group) {
  Vec values[kVectors], highest = {}, lowest = {};
  for (int i = 0; i < kVectors; ++i) {
    values[i] = load_weights(weights + group * kGroup + i * kLanes);
    highest = at_least(highest, values[i]);
    lowest = at_most(lowest, values[i]);
  }
  const float high = lane_max(highest), low = -lane_max(-lowest);
  float peak = high > -low ? high : low;
  if (std::abs(peak) < 1e-30f) peak = 1;
  Vec units[kVectors];
  for (int i = 0; i < kVectors; ++i) units[i] = to_whole(values[i] / peak * kUnit);
  const float scale = args.scales[group] = best_scale(args, table, units, peak);
  for (int i = 0; i < kVectors; ++i) grid.write(args.out, group * kGroup + i * kLanes, values[i] / scale);
}

}  // namespace

void quantize(Context& context, const QuantizeArgs& args) {
  with_panels({args.weights, args.storage, 0, 0, nullptr, 0, nullptr, nullptr}, [&](const auto* weights) {
    const auto run = [&](const auto& grid) {
      const uint8_t* table = levels_of_units(context, args, grid);
      context.for_rows(args.groups, kGroup, [&](int64_t group) { round_group(args, weights, grid, table, group); });
    };
    args.levels ? run(FourBits(args.levels)) : run(EightBits{});
  });
}

}  // namespace hotshoe
