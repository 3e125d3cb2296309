// Putting a weight into panels, and taking its rows out again for an embedding.

#include "panels.h"

#include "context.h"

namespace hotshoe {

void pack(Context& context, const PackArgs& args) {
  const int64_t outputs = args.matrix.outputs, inputs = args.matrix.inputs;
  with_panels(args.matrix, [&](auto* panels) {
    using Weight = std::remove_pointer_t<decltype(panels)>;
    const auto* weight = static_cast<const Weight*>(args.weight);
    context.for_rows(divide_up(outputs, kPanelColumns), inputs * kPanelColumns, [&](int64_t panel) {
      for (int64_t input = 0; input < inputs; ++input) {
        Weight* line = panels + (panel * inputs + input) * kPanelColumns;
        for (int column = 0; column < kPanelColumns; ++column) {
          const int64_t output = panel * kPanelColumns + column;
          line[panel_slot<Weight>(column)] = output < outputs ? weight[output * inputs + input] : Weight{};
        }
      }
    });
  });
}

void lookup(Context& context, const LookupArgs& args) {
  const int64_t inputs = args.matrix.inputs;
  for (int64_t row = 0; row < args.rows; ++row) {
    if (args.ids[row] < 0 || args.ids[row] >= args.matrix.outputs) {
      throw std::out_of_range("an id lies outside its embedding table");
    }
  }
  with_panels(args.matrix, [&](const auto* panels) {
    context.for_rows(args.rows, inputs * kLanes, [&](int64_t row) {
      const int32_t id = args.ids[row];
      const auto* panel = panels + id / kPanelColumns * inputs * kPanelColumns;
      for (int64_t input = 0; input < inputs; ++input) {
        Vec low, high;
        load_columns(panel + input * kPanelColumns, low, high);
        args.out[row * inputs + input] = (id % kPanelColumns < kLanes ? low : high)[id % kLanes];
      }
    });
  });
}

}  // namespace hotshoe
