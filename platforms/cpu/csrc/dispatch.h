#pragma once

#include "calls.h"
#include "context.h"

namespace hotshoe {

// Gives the results of running the calls in order.
void run_calls(Context& context, const Call* calls, int64_t count);

}  // namespace hotshoe
