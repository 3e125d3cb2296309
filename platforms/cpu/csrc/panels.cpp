// Putting a floating-point weight into panels.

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

}  // namespace hotshoe
