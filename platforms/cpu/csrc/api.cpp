// The C interface. It takes pointers and sizes only, so one build serves every torch release.

#include <cstring>
#include <exception>
#include <new>
#include <stdexcept>

#include "calls.h"
#include "context.h"
#include "recurrent.h"
#include "simd.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define HOTSHOE_API extern "C" __attribute__((visibility("default")))

namespace hotshoe {
namespace {

template <typename Args>
void invoke(void (*kernel)(Context&, const Args&), Context& context, const Call& call) {
  static_assert(sizeof(Args) <= sizeof(call.words));
  Args args;
  std::memcpy(&args, call.words, sizeof(Args));
  kernel(context, args);
}

void run(Context& context, const Call& call) {
  switch (call.kernel) {
    case Kernel::kPack: return invoke(pack, context, call);
    case Kernel::kQuantize: return invoke(quantize, context, call);
    case Kernel::kLinear: return invoke(linear, context, call);
    case Kernel::kLookup: return invoke(lookup, context, call);
    case Kernel::kAdd: return invoke(add, context, call);
    case Kernel::kNorm: return invoke(norm, context, call);
    case Kernel::kRotaryAngles: return invoke(rotary_angles, context, call);
    case Kernel::kRotary: return invoke(rotary, context, call);
    case Kernel::kActivation: return invoke(activation, context, call);
    case Kernel::kAttention: return invoke(attention, context, call);
    case Kernel::kLogSoftmax: return invoke(log_softmax, context, call);
    case Kernel::kSample: return invoke(sample, context, call);
    case Kernel::kExperts: return invoke(experts, context, call);
    case Kernel::kRoute: return invoke(route, context, call);
    case Kernel::kHeadLinear: return invoke(head_linear, context, call);
    case Kernel::kCausalConv: return invoke(causal_conv, context, call);
    case Kernel::kDeltaRule: return invoke(delta_rule, context, call);
    case Kernel::kSelectiveScan: return invoke(selective_scan, context, call);
    case Kernel::kGatedNorm: return invoke(gated_norm, context, call);
    case Kernel::kConcat: return invoke(concat, context, call);
    case Kernel::kAddLora: return invoke(add_lora, context, call);
  }
  throw std::invalid_argument("unknown kernel");
}

}  // namespace
}  // namespace hotshoe

// Whether this processor can run the library built for `isa`. Ask the plainest library.
HOTSHOE_API int hotshoe_supports(const char* isa) {
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (!std::strcmp(isa, "avx2")) return avx2;
  if (!std::strcmp(isa, "avx512")) return avx512;
  if (!std::strcmp(isa, "avx512-vnni")) return avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  if (!std::strcmp(isa, "neon-dot")) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (!std::strcmp(isa, "neon-dot")) return true;
#endif
  return !std::strcmp(isa, "baseline") || !std::strcmp(isa, "neon");
}

HOTSHOE_API int hotshoe_panel_columns() { return hotshoe::kPanelColumns; }

HOTSHOE_API hotshoe::Context* hotshoe_open(int threads) { return new (std::nothrow) hotshoe::Context(threads); }

HOTSHOE_API void hotshoe_close(hotshoe::Context* context) { delete context; }

// For when a call hangs: later ones get other threads, and do not wait for it.
HOTSHOE_API void hotshoe_replace_threads() { hotshoe::ThreadPool::replace_shared(); }

// Runs `count` calls in order. Returns null, or a message that lasts until this thread's next call.
HOTSHOE_API const char* hotshoe_run(hotshoe::Context* context, const hotshoe::Call* calls, int64_t count) {
  thread_local char message[256];
  try {
    const auto turn = context->take_turn();
    for (int64_t i = 0; i < count; ++i) hotshoe::run(*context, calls[i]);
    return nullptr;
  } catch (const std::exception& error) {
    return std::strncpy(message, error.what(), sizeof(message) - 1);
  }
}
