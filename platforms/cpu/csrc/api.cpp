// The C interface. It takes pointers and sizes only, so one build serves every torch release.

#include <cstring>
#include <exception>
#include <new>
#include <string_view>

#include "calls.h"
#include "context.h"
#include "dispatch.h"
#include "simd.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define HOTSHOE_API extern "C" __attribute__((visibility("default")))

namespace hotshoe {
namespace {

// Whether the processor and the system allow a build, or a kind of bfloat16 arithmetic.
bool supports(std::string_view name) {
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too, which older compilers cannot ask about. Nor can they about the
  // rest.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  unsigned first[4] = {}, second[4] = {};
  __get_cpuid_count(7, 0, first, first + 1, first + 2, first + 3);
  if (first[0] >= 1) __get_cpuid_count(7, 1, second, second + 1, second + 2, second + 3);
  const bool bfloat16 = avx512 && second[0] >> 5 & 1;
  if (name == "avx2") return avx2;
  if (name == "avx2-vnni") return avx2 && second[0] >> 4 & 1;
  if (name == "avx512") return avx512;
  if (name == "avx512-vnni") return avx512 && __builtin_cpu_supports("avx512vnni");
  if (name == "avx512-bf16") return bfloat16;
#if defined(__linux__)
  // A process must ask for the tile registers, which enlarge what a signal saves.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  const bool amx = bfloat16 && first[3] >> 22 & 1 && first[3] >> 24 & 1;
  if (name == "amx") return amx && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
#elif defined(__aarch64__) && defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (name == "neon-dot") return dot;
  if (name == "neon-i8mm") return dot && getauxval(AT_HWCAP2) >> 13 & 1;
  if (name == "neon-bf16") return getauxval(AT_HWCAP2) >> 14 & 1;
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof(value);
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
  };
  if (name == "neon-dot") return true;
  if (name == "neon-i8mm") return has("hw.optional.arm.FEAT_I8MM");
  if (name == "neon-bf16") return has("hw.optional.arm.FEAT_BF16");
#endif
  return name == "baseline" || name == "neon";
}

}  // namespace
}  // namespace hotshoe

// Whether this processor can run the build or the arithmetic of this name. Ask the plainest library.
HOTSHOE_API int hotshoe_supports(const char* name) { return hotshoe::supports(name); }

// Whether this library was built with the 16-bit arithmetic that a `Storage` needs.
HOTSHOE_API int hotshoe_has_arithmetic(int64_t storage) {
  return hotshoe::has_arithmetic(static_cast<hotshoe::Storage>(storage));
}

HOTSHOE_API int hotshoe_panel_columns() { return hotshoe::kPanelColumns; }

HOTSHOE_API hotshoe::Context* hotshoe_open(int threads) { return new (std::nothrow) hotshoe::Context(threads); }

HOTSHOE_API void hotshoe_close(hotshoe::Context* context) { delete context; }

// For when a call hangs: later ones get other threads, and do not wait for it.
HOTSHOE_API void hotshoe_replace_threads() { hotshoe::ThreadPool::replace_shared(); }

// For benchmarks, while no call runs.
HOTSHOE_API void hotshoe_pool_totals(hotshoe::ThreadPool::Totals* out) {
  *out = hotshoe::ThreadPool::shared().totals();
}

// Runs `count` calls in order; `wanted` is optional. Returns null, or a message that lasts until this thread's next
// call.
HOTSHOE_API const char* hotshoe_run(hotshoe::Context* context, const hotshoe::Call* calls, int64_t count,
                                    const hotshoe::WantedRows* wanted) {
  thread_local char message[256];
  try {
    const auto turn = context->take_turn();
    wanted ? hotshoe::run_calls(*context, calls, count, *wanted) : hotshoe::run_calls(*context, calls, count);
    return nullptr;
  } catch (const std::exception& error) {
    return std::strncpy(message, error.what(), sizeof(message) - 1);
  }
}
