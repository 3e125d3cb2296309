#pragma once

#include "calls.h"
#include "context.h"

namespace hotshoe {

// Gives the results of running the calls in order.
void run_calls(Context& context, const Call* calls, int64_t count);

// All that is read after some calls: `count` of a result's rows, in ascending order.
struct WantedRows {
  Rows result;
  int64_t total_rows;
  const int32_t* rows;
  int64_t count;
};

// May leave the other rows unwritten. After a prompt's last attention, only its last token needs any more work.
void run_calls(Context& context, const Call* calls, int64_t count, const WantedRows& wanted);

}  // namespace hotshoe
