// Every kernel and its arguments. Each argument is one 8-byte word, so that a whole forward pass is a
// plain array of calls. hotshoe_cpu writes the words in the order declared here.
//
// Activations are float32. Outputs are contiguous, and strides count elements from one row to the next.
// A row's result never depends on the other rows, on their number or on the number of threads.

#pragma once

#include <cstdint>

namespace hotshoe {

class Context;

enum class Kernel : int64_t {
  kPack,
  kLinear,
  kLookup,
  kAdd,
  kNorm,
  kRotaryAngles,
  kRotary,
  kActivation,
  kAttention,
  kLogSoftmax,
  kSample,
  kExperts,
  kRoute,
  kHeadLinear,
  // recurrent.h
  kCausalConv,
  kDeltaRule,
  kSelectiveScan,
  kGatedNorm,
  // elementwise.cpp
  kConcat,
  kQuantize,
  // lora.cpp
  kAddLora,
};
enum class Storage : int64_t {
  // panels.h
  kFloat32,
  kFloat16,
  kBFloat16,
  // widening.h
  kInt8,
  kFloat8,
  kZeroed4,
  kTabled4,
  // integer_linear.cpp
  kIntegers8,
  kIntegers4,
  // packed.h, with float32 and with integer products
  kPacked,
  kPackedIntegers,
  // 16-bit arithmetic (dot_steps.h). A matrix has float32's panels, with two neighbouring inputs in each lane.
  kBFloat16Pairs,
  kAmxPairs,
  kInt16Pairs,  // only for pages
};
enum class ActivationKind : int64_t { kSilu, kGelu, kGeluTanh, kRelu, kTanh, kSigmoid, kReluSquared };

struct Call {
  Kernel kernel;
  int64_t words[31];
};

struct Rows {
  const float* data;
  int64_t stride;

  const float* operator[](int64_t row) const { return data + row * stride; }
};

// A weight of shape [outputs, inputs], held as panels of kPanelColumns outputs. See Storage for the layouts.
struct PackedMatrix {
  void* panels;
  Storage storage;
  int64_t outputs, inputs;
  // Only for quantised weights.
  const float* scales;
  int64_t group_size;
  const void* levels;          // zeros, a table of 16, or a PackedFormat
  const int32_t* permutation;  // optional: the activation that each input of the panels multiplies
};

struct PackArgs {
  PackedMatrix matrix;
  const void* weight;   // contiguous, of the matrix's storage type
  const float* scales;  // only for integer products: [outputs][groups]
};

// One of `count` near-equal shares of some work. A count of 0 is all of it.
struct Part {
  int64_t index, count;
};

struct LinearArgs {
  float* out;
  Rows x;
  int64_t rows;
  PackedMatrix matrix;
  const float* bias;  // optional
  Part columns;       // the outputs to compute; the others are left as they are
  // Optional, and set by dispatch.cpp: a call that is yet to write x, and what runs it for one row.
  const Call* producer = nullptr;
  void (*produce)(const Call&, int64_t row) = nullptr;

  // A product takes each row this way, once, in its first pass.
  const float* take_row(int64_t row) const {
    if (producer) produce(*producer, row);
    return x[row];
  }
};

struct LookupArgs {
  float* out;
  const int32_t* ids;
  int64_t rows;
  PackedMatrix matrix;
};

struct AddArgs {
  float* out;
  Rows x, y;
  int64_t rows, size;
  int64_t multiplies;  // instead
};

// A [rows, heads, size] tensor of any strides.
struct StridedHeads {
  Rows rows;
  int64_t head_stride, stride, size;
};

struct ConcatArgs {
  float* out;
  int64_t rows, heads;
  StridedHeads parts[2];
};

struct NormArgs {
  float* out;
  float* sum;  // with `residual`: receives x + residual, which is what gets normalised
  Rows x, residual;
  int64_t rows, size;
  const float* weight;
  const float* bias;  // layer norm with it, RMS norm without
  double eps;
};

struct RotaryAnglesArgs {
  float* out;
  const int32_t* positions;
  const float* frequencies;
  int64_t rows, pairs;
  double scale;
};

struct RotaryArgs {
  float* out;
  Rows x, angles;
  int64_t rows, heads, head_size, pairs;
};

// The fields of that name in hotshoe.plugin.ExpertsSpec.
struct GateAdjustments {
  float limit, alpha, offset;
};

struct ActivationArgs {
  float* out;
  Rows x;
  int64_t rows, size;
  ActivationKind kind;
  int64_t gated;                       // each row of x then has a second `size` values to multiply by
  const GateAdjustments* adjustments;  // optional
};

struct AttentionArgs {
  float* out;
  Rows query, key, value;  // null values are latent: the start of each key
  int64_t rows;
  // {sequences, table width, cache groups, query lengths..., context lengths..., each group's block tables...}
  const int32_t* layout;
  void* cache;            // null for cacheless attention; see pages.h
  Storage cache_storage;  // or that of the pages that cacheless attention makes
  int64_t cache_blocks, block_size;
  int64_t heads, kv_heads, head_size;
  int64_t causal, window;  // a window of 0 is none
  double scale, soft_cap;  // likewise a cap of 0
  int64_t chunk;           // and a chunk of 0
  int64_t value_size;
  const float* sinks;          // optional
  const int32_t* lookahead;    // optional
  const float* position_bias;  // optional: [heads][2 * bias_reach + 1]
  int64_t bias_reach;
  int64_t cache_group, block_stride;
};

struct LogSoftmaxArgs {
  float* out;
  Rows logits;
  int64_t rows, size;
};

struct SampleArgs {
  int32_t* out;
  Rows logits;
  int64_t rows, size;
  const float* temperature;  // null for argmax; the rest is then not read
  const float* min_p;
  const int32_t* top_k;
  const float* top_p;
  const float* uniform;
};

// The arguments of hotshoe.plugin.Ops.round_groups.
struct QuantizeArgs {
  uint8_t* out;
  float* scales;
  void* weights;
  Storage storage;
  int64_t groups;
  const float* levels;  // 16 of them, or null for 8 bits
  const float* peaks;
  int64_t peak_count;
};

struct RouteArgs {
  int32_t* out;
  float* shares;
  Rows logits;
  int64_t rows, experts, chosen;
  const float* bias;  // optional
  int64_t sigmoid, renormalize;
  double scale;
  int64_t groups, chosen_groups, group_rank_by;
};

struct HeadLinearArgs {
  float* out;
  Rows x;
  int64_t head_stride, rows, heads;
  const PackedMatrix* matrices;
};

struct ExpertsArgs {
  float* out;
  float* workspace;  // [rows * chosen, size]
  Rows x;
  int64_t rows, chosen;
  const int32_t* experts;
  const float* shares;
  const PackedMatrix *up, *down;
  const float *up_bias, *down_bias;  // optional
  int64_t count;
  ActivationKind kind;
  const GateAdjustments* adjustments;  // optional
  int64_t scales_input;
};

// As in hotshoe.plugin.Ops.add_lora.
struct AddLoraArgs {
  float* y;
  int64_t y_stride;
  Rows x;
  int64_t rows;
  const int32_t* slots;
  const float *a, *b;
  const int32_t* ranks;
  int64_t slot_count, parts, rank, inputs, outputs;
  const int32_t* widths;  // of each part
};

bool has_arithmetic(Storage);
void pack(Context&, const PackArgs&);
void quantize(Context&, const QuantizeArgs&);
void linear(Context&, const LinearArgs&);
void amx_linear(Context&, const LinearArgs&);
void lookup(Context&, const LookupArgs&);
void add(Context&, const AddArgs&);
void concat(Context&, const ConcatArgs&);
void norm(Context&, const NormArgs&);
void rotary_angles(Context&, const RotaryAnglesArgs&);
void rotary(Context&, const RotaryArgs&);
void activation(Context&, const ActivationArgs&);
void attention(Context&, const AttentionArgs&);
void log_softmax(Context&, const LogSoftmaxArgs&);
void sample(Context&, const SampleArgs&);
void experts(Context&, const ExpertsArgs&);
void route(Context&, const RouteArgs&);
void head_linear(Context&, const HeadLinearArgs&);
void add_lora(Context&, const AddLoraArgs&);

}  // namespace hotshoe
