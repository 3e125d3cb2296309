// Taking a packed matrix's rows out again, for an embedding.

#include "context.h"
#include "integer_linear.h"
#include "panels.h"
#include "widening.h"

namespace hotshoe {
namespace {

template <typename Weight>
HOTSHOE_INLINE float weight_at(const Weight* line, int64_t column) {
  Vec low, high;
  load_columns(line, low, high);
  float columns[kPanelColumns];
  store(columns, low);
  store(columns + kLanes, high);
  return columns[column];
}

void copy_widened_row(const PackedMatrix& matrix, int64_t id, float* out) {
  constexpr int64_t kPiece = 64;
  float piece[kPiece * kPanelColumns];
  for (int64_t first = 0; first < matrix.inputs; first += kPiece) {
    const int64_t count = std::min(kPiece, matrix.inputs - first);
    widen_panel(matrix, id / kPanelColumns, first, count, piece);
    for (int64_t i = 0; i < count; ++i) {
      out[matrix.permutation ? matrix.permutation[first + i] : first + i] =
          piece[i * kPanelColumns + id % kPanelColumns];
    }
  }
}

void copy_paired_row(const PackedMatrix& matrix, int64_t id, float* out) {
  const int64_t pairs = matrix.inputs / 2;
  const auto* column =
      static_cast<const uint32_t*>(matrix.panels) + id / kPanelColumns * pairs * kPanelColumns + id % kPanelColumns;
  for (int64_t i = 0; i < pairs; ++i) {
    *out++ = bit_cast<float>(column[i * kPanelColumns] << 16);
    *out++ = bit_cast<float>(column[i * kPanelColumns] & 0xffff0000);
  }
}

}  // namespace

void lookup(Context& context, const LookupArgs& args) {
  const PackedMatrix& matrix = args.matrix;
  const int64_t inputs = matrix.inputs;
  for (int64_t row = 0; row < args.rows; ++row) {
    if (args.ids[row] < 0 || args.ids[row] >= matrix.outputs) {
      throw std::out_of_range("an id lies outside its embedding table");
    }
  }
  const auto for_ids = [&](const auto& copy_row) {
    context.for_rows(args.rows, inputs * kLanes,
                     [&](int64_t row) { copy_row(matrix, args.ids[row], args.out + row * inputs); });
  };
  if (multiplies_integers(matrix.storage)) return for_ids(copy_integer_row);
  if (holds_pairs(matrix.storage)) return for_ids(copy_paired_row);
  if (needs_widening(matrix.storage)) return for_ids(copy_widened_row);
  with_panels(matrix, [&](const auto* panels) {
    for_ids([&](const PackedMatrix&, int64_t id, float* out) {
      const auto* panel = panels + id / kPanelColumns * inputs * kPanelColumns;
      for (int64_t i = 0; i < inputs; ++i) out[i] = weight_at(panel + i * kPanelColumns, id % kPanelColumns);
    });
  });
}

}  // namespace hotshoe
