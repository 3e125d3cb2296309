// Calls in which each row of the output depends only on that row of the inputs.

#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "calls.h"
#include "simd.h"

namespace hotshoe {

constexpr int kLongestChain = 16;

template <typename Args>
Args arguments(const Call& call) {
  static_assert(sizeof(Args) <= sizeof(call.words));
  return read<Args>(call.words);
}

// These call visit(pointer, stride, width, is_written) for each array of floats. One with no stride is for all rows.
template <typename Visit>
void for_operands(LinearArgs& args, const Visit& visit) {
  visit(args.out, args.matrix.outputs, args.matrix.outputs, true);
  visit(args.x.data, args.x.stride, args.matrix.inputs, false);
  visit(args.bias, 0, args.matrix.outputs, false);
}

template <typename Visit>
void for_operands(NormArgs& args, const Visit& visit) {
  visit(args.out, args.size, args.size, true);
  visit(args.sum, args.size, args.size, true);
  visit(args.x.data, args.x.stride, args.size, false);
  visit(args.residual.data, args.residual.stride, args.size, false);
  visit(args.weight, 0, args.size, false);
  visit(args.bias, 0, args.size, false);
}

template <typename Visit>
void for_operands(ActivationArgs& args, const Visit& visit) {
  visit(args.out, args.size, args.size, true);
  visit(args.x.data, args.x.stride, args.gated ? 2 * args.size : args.size, false);
}

template <typename Visit>
void for_operands(AddArgs& args, const Visit& visit) {
  visit(args.out, args.size, args.size, true);
  visit(args.x.data, args.x.stride, args.size, false);
  visit(args.y.data, args.y.stride, args.size, false);
}

template <typename Visit>
void for_operands(RotaryArgs& args, const Visit& visit) {
  const int64_t size = args.heads * args.head_size;
  visit(args.out, size, size, true);
  visit(args.x.data, args.x.stride, size, false);
  visit(args.angles.data, args.angles.stride, 2 * args.pairs, false);
}

// Calls body(args) if the call works row by row.
template <typename Body>
void with_row_arguments(const Call& call, const Body& body) {
  switch (call.kernel) {
    case Kernel::kLinear: return body(arguments<LinearArgs>(call));
    case Kernel::kNorm: return body(arguments<NormArgs>(call));
    case Kernel::kActivation: return body(arguments<ActivationArgs>(call));
    case Kernel::kAdd: return body(arguments<AddArgs>(call));
    case Kernel::kRotary: return body(arguments<RotaryArgs>(call));
    default: return;
  }
}

// Returns 0 for a call that does not work row by row.
inline int64_t rows_of(const Call& call) {
  int64_t rows = 0;
  with_row_arguments(call, [&](const auto& args) { rows = args.rows; });
  return rows;
}

// The same call, for `count` rows from `top`.
template <typename Args>
Args slice_rows(Args args, int64_t top, int64_t count) {
  for_operands(args, [top](auto*& data, int64_t stride, int64_t, bool) {
    if (data) data += top * stride;
  });
  args.rows = count;
  return args;
}

// The same for each of a chain's `length` calls.
inline std::array<Call, kLongestChain> slice_chain(const Call* calls, int64_t length, int64_t top, int64_t count) {
  std::array<Call, kLongestChain> parts;
  for (int64_t i = 0; i < length; ++i) {
    parts[i] = calls[i];
    with_row_arguments(calls[i], [&](const auto& args) {
      const auto part = slice_rows(args, top, count);
      std::memcpy(parts[i].words, &part, sizeof(part));
    });
  }
  return parts;
}

// An operand's place in memory, in floats.
struct Operand2D {
  int64_t start, stride, width;
  bool is_written;

  int64_t end(int64_t rows) const { return start + (rows - 1) * stride + width; }

  // Whether one row may be read or written while the other operand's other rows are.
  bool keeps_rows_apart_from(const Operand2D& other, int64_t rows) const {
    if (!is_written && !other.is_written) return true;
    if (end(rows) <= other.start || other.end(rows) <= start) return true;
    return stride == other.stride && std::max(end(1), other.end(1)) - std::min(start, other.start) <= stride;
  }
};

// How many of the first calls can take their rows in any order.
inline int64_t chain_length(const Call* calls, int64_t count, int64_t most_weights = INT64_MAX) {
  constexpr int64_t kMostOperands = 6;
  const int64_t rows = rows_of(calls[0]);
  Operand2D operands[kLongestChain * kMostOperands];
  int64_t length = 0, seen = 0, weights = 0;
  for (; length < std::min<int64_t>(count, kLongestChain) && rows_of(calls[length]) == rows; ++length) {
    if (calls[length].kernel == Kernel::kLinear) {
      const PackedMatrix matrix = arguments<LinearArgs>(calls[length]).matrix;
      weights += matrix.outputs * matrix.inputs;
    }
    bool joins = weights <= most_weights;
    with_row_arguments(calls[length], [&](auto args) {
      for_operands(args, [&](const float* data, int64_t stride, int64_t width, bool is_written) {
        if (!data) return;
        const Operand2D operand = {reinterpret_cast<intptr_t>(data) / 4, stride, width, is_written};
        for (int64_t i = 0; i < seen; ++i) joins &= operand.keeps_rows_apart_from(operands[i], rows);
        operands[seen++] = operand;
      });
    });
    if (!joins) break;
  }
  return length;
}

}  // namespace hotshoe
