// Rounding weights to 8 or 4 bits as a model loads. It gives the bits of `Ops.round_groups`, which says how.

#include <cmath>

#include "context.h"
#include "integer_simd.h"
#include "panels.h"

namespace hotshoe {
namespace {

constexpr int kGroup = 32, kVectors = kGroup / kLanes;
constexpr int64_t kGroupsAtOnce = 8;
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
    for (int i = 0; i < kLanes; i += 4) {
      const uint32_t four = read<uint32_t>(reinterpret_cast<const char*>(&codes) + i), pairs = four | four >> 4;
      out[(first + i) / 2] = pairs;
      out[(first + i) / 2 + 1] = pairs >> 16;
    }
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

// A group on its way through the passes below.
struct Group {
  Vec values[kVectors];
  float units[kGroup];  // the values as whole numbers, of which the peak is kUnit
  int32_t places[kGroup];
  float peak, best_scale;
  double least_error;
  Vec products, squares;
};

template <typename Weight>
HOTSHOE_INLINE void find_peak(const Weight* weights, Group& group) {
  Vec highest = {}, lowest = {};
  HOTSHOE_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Vec values = group.values[i] = load_weights(weights + i * kLanes);
    highest = at_least(highest, values);
    lowest = at_most(lowest, values);
  }
  const Vec high = splat(lane_max(highest)), low = splat(lane_max(-lowest));
  group.peak = (at_least(high, low) < 1e-30f ? splat(1) : high > low ? high : -low)[0];
  group.best_scale = NAN;
  group.least_error = INFINITY;
}

HOTSHOE_INLINE void to_units(Group& group) {
  HOTSHOE_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Vec units = to_whole(group.values[i] / group.peak * kUnit);
    const Ints places = __builtin_convertvector(units == units ? units : Vec{}, Ints) + kUnit;
    store(group.units + i * kLanes, units);
    std::memcpy(group.places + i * kLanes, &places, sizeof(places));
  }
}

// Each lane tries one of the peaks. The sums are exact, in any order.
HOTSHOE_INLINE void try_peaks(const uint8_t* table, Group& group) {
  constexpr int kChains = 4;
  Vec products[kChains] = {}, squares[kChains] = {};
  for (int first = 0; first < kGroup; first += kChains) {
    HOTSHOE_UNROLL
    for (int i = 0; i < kChains; ++i) {
      const Vec levels = __builtin_convertvector(load_signed(table + int64_t{group.places[first + i]} * kLanes), Vec);
      products[i] = multiply_add(levels, splat(group.units[first + i]), products[i]);
      squares[i] = multiply_add(levels, levels, squares[i]);
    }
  }
  group.products = products[0] + products[1] + (products[2] + products[3]);
  group.squares = squares[0] + squares[1] + (squares[2] + squares[3]);
}

// Keeps the first of the scales that leave the least error.
HOTSHOE_INLINE void choose_scale(int64_t count, Group& group) {
  const Vec products = group.products, squares = group.squares;
  const Vec scales = bit_cast<Vec>(to_bfloat16(products / at_least(squares, splat(1)) * (group.peak / kUnit)));
  const Vec fitted = scales / group.peak * kUnit;
  double errors[kLanes], least = group.least_error;
  for (int lane = 0; lane < kLanes; ++lane) {
    const double fit = fitted[lane];
    errors[lane] = fit * (fit * squares[lane] - 2.0 * products[lane]);
  }
  // Which lane wins is a toss-up, so this is written to need no branch.
  uint32_t improvements = 0;
  for (int lane = 0; lane < count; ++lane) {
    improvements |= static_cast<uint32_t>(errors[lane] < least) << lane;
    least = std::min(least, errors[lane]);
  }
  if (improvements) group.best_scale = scales[31 - __builtin_clz(improvements)];
  group.least_error = least;
}

// In passes over several groups, since one alone is a long chain of dependent steps.
template <typename Weight, typename Grid>
void round_groups(const QuantizeArgs& args, const Weight* weights, const Grid& grid, const uint8_t* table,
                  int64_t first, int64_t count) {
  Group groups[kGroupsAtOnce];
  for (int64_t i = 0; i < count; ++i) find_peak(weights + (first + i) * kGroup, groups[i]);
  for (int64_t i = 0; i < count; ++i) to_units(groups[i]);
  for (int64_t tried = 0; tried < args.peak_count; tried += kLanes, table += kUnits * kLanes) {
    for (int64_t i = 0; i < count; ++i) try_peaks(table, groups[i]);
    for (int64_t i = 0; i < count; ++i) choose_scale(std::min<int64_t>(kLanes, args.peak_count - tried), groups[i]);
  }
  for (int64_t i = 0; i < count; ++i) {
    const float scale = args.scales[first + i] = groups[i].best_scale == 0 ? 1 : groups[i].best_scale;
    for (int j = 0; j < kVectors; ++j)
      grid.write(args.out, (first + i) * kGroup + j * kLanes, groups[i].values[j] / scale);
  }
}

}  // namespace

void quantize(Context& context, const QuantizeArgs& args) {
  with_panels({args.weights, args.storage, 0, 0, nullptr, 0, nullptr, nullptr}, [&](const auto* weights) {
    const auto run = [&](const auto& grid) {
      const uint8_t* table = levels_of_units(context, args, grid);
      context.for_rows(divide_up(args.groups, kGroupsAtOnce), kGroupsAtOnce * kGroup, [&](int64_t batch) {
        const int64_t first = batch * kGroupsAtOnce;
        round_groups(args, weights, grid, table, first, std::min(kGroupsAtOnce, args.groups - first));
      });
    };
    args.levels ? run(FourBits(args.levels)) : run(EightBits{});
  });
}

}  // namespace hotshoe
