// The kernels of recurrent layers, and their arguments. hotshoe.plugin's RecurrentOps defines what they compute.
//
// Each goes through a sequence token by token, so a result does not depend on how its prompt was chunked.

#pragma once

#include <stdexcept>
#include <vector>

#include "calls.h"

namespace hotshoe {

struct Route {
  int32_t source, offset, target;
};

// The consecutive rows that continue one sequence.
struct Run {
  int64_t begin, end;
};

struct States {
  float* data;
  int64_t slots;
  const Route* routes;
  int64_t rows;

  // Checks the routes too, since a wrong slot would write outside the states.
  std::vector<Run> runs() const {
    std::vector<Run> found;
    for (int64_t row = 0; row < rows; ++row) {
      const Route& route = routes[row];
      if (route.source < 0 || route.source >= slots || route.target < 0 || route.target >= slots) {
        throw std::out_of_range("a slot lies outside the recurrent states");
      }
      if (route.offset == 0 || row == 0) found.push_back({row, row});
      if (route.offset != row - found.back().begin) throw std::out_of_range("a run's rows are not consecutive");
      ++found.back().end;
    }
    return found;
  }
};

struct CausalConvArgs {
  float* out;
  Rows x;
  int64_t channels, width;
  const float* weight;
  const float* bias;  // optional
  int64_t applies_silu;
  States states;
};

struct ScanArgs {
  float* out;
  Rows query, key, value, time_steps;
  int64_t key_heads, heads, key_size, value_size;
  const float *step_bias, *decay_rates;
  States states;
};

struct DeltaRuleArgs {
  ScanArgs scan;
  Rows strengths;
};

struct SelectiveScanArgs {
  ScanArgs scan;
  const float* skip;
  double least_step, most_step;
};

struct GatedNormArgs {
  float* out;
  Rows x, gate;
  int64_t rows, size, group_size;
  const float* weight;
  double eps;
  int64_t gate_first;
};

void causal_conv(Context&, const CausalConvArgs&);
void delta_rule(Context&, const DeltaRuleArgs&);
void selective_scan(Context&, const SelectiveScanArgs&);
void gated_norm(Context&, const GatedNormArgs&);

}  // namespace hotshoe
