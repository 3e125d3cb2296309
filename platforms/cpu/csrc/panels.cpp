// Putting a weight into panels.

#include "panels.h"

#include "context.h"
#include "integer_linear.h"

namespace hotshoe {

void pack(Context& context, const PackArgs& args) {
  if (multiplies_integers(args.matrix.storage)) return pack_integers(context, args);
  constexpr int64_t kStretch = 128;
  const int64_t outputs = args.matrix.outputs, inputs = args.matrix.inputs;
  with_panels(args.matrix, [&](auto* panels) {
    using Weight = std::remove_pointer_t<decltype(panels)>;
    const auto* weight = static_cast<const Weight*>(args.weight);
    context.for_rows(divide_up(outputs, kPanelColumns), inputs * kPanelColumns, [&](int64_t panel) {
      // A stretch of one row at a time, since the rows often lie in the same few cache sets.
      for (int64_t first = 0; first < inputs; first += kStretch) {
        const int64_t end = std::min(inputs, first + kStretch);
        for (int column = 0; column < kPanelColumns; ++column) {
          const int64_t output = panel * kPanelColumns + column;
          Weight* target = panels + panel * inputs * kPanelColumns + panel_slot<Weight>(column);
          for (int64_t input = first; input < end; ++input)
            target[input * kPanelColumns] = output < outputs ? weight[output * inputs + input] : Weight{};
        }
      }
    });
  });
}

}  // namespace hotshoe
