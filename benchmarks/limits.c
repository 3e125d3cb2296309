// Prints the bytes a second that this many threads can read from memory, and their operations a second in float32,
// in bfloat16 and on bytes. The last two are 0 without AVX-512's dot products.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float Vec __attribute__((vector_size(4 * LANES)));

enum { kBytes = 1 << 30, kStreams = 4, kChains = LANES == 16 ? 24 : 12, kLinks = 1 << 24, kRounds = 5 };
static long threads;
static Vec* memory;
static volatile float sink;

static void* read_memory(void* index) {
  const long length = kBytes / sizeof(Vec) / threads / kStreams;
  const Vec* own = memory + (long)index * length * kStreams;
  Vec sums[kStreams] = {0};
  for (long i = 0; i < length; ++i) {
    for (int s = 0; s < kStreams; ++s) {
      __builtin_prefetch(own + s * length + i + 2048 / sizeof(Vec));
      sums[s] += own[s * length + i];
    }
  }
  for (int s = 0; s < kStreams; ++s) sink = sums[s][0];
  return NULL;
}

static void* multiply_add(void* index) {
  const Vec factor = memory[(long)index], term = memory[(long)index + 1];
  Vec sums[kChains];
  for (int c = 0; c < kChains; ++c) sums[c] = memory[c];
  for (long i = 0; i < kLinks; ++i) {
#pragma GCC unroll 24
    for (int c = 0; c < kChains; ++c) sums[c] = sums[c] * factor + term;
  }
  for (int c = 0; c < kChains; ++c) memory[kChains + (long)index * kChains + c] = sums[c];
  return NULL;
}

#define DOT_PRODUCTS(name, instruction)                                                        \
  static void* name(void* index) {                                                             \
    const Vec operand = memory[(long)index];                                                   \
    Vec sums[kChains] = {0};                                                                   \
    for (long i = 0; i < kLinks; ++i) {                                                        \
      _Pragma("GCC unroll 24") for (int c = 0; c < kChains; ++c)                               \
          __asm__ volatile(instruction " %1, %1, %0" : "+v"(sums[c]) : "v"(operand));          \
    }                                                                                          \
    return NULL;                                                                               \
  }

#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
DOT_PRODUCTS(dot_bfloat16s, "vdpbf16ps")
DOT_PRODUCTS(dot_bytes, "vpdpbusd")
#endif

static double best_seconds(void* (*work)(void*)) {
  double best = 1e9;
  for (int round = 0; round < kRounds; ++round) {
    pthread_t workers[threads];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < threads; ++i) pthread_create(workers + i, NULL, work, (void*)i);
    for (long i = 0; i < threads; ++i) pthread_join(workers[i], NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    const double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
    if (seconds < best) best = seconds;
  }
  return best;
}

int main(int count, char** arguments) {
  threads = count > 1 ? atol(arguments[1]) : 1;
  memory = aligned_alloc(2 << 20, kBytes);
#ifdef MADV_HUGEPAGE
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  memset(memory, 0x3c, kBytes);
  printf("%.0f ", kBytes / best_seconds(read_memory));
  const double operations = 2.0 * LANES * kChains * kLinks * threads;
  printf("%.0f ", operations / best_seconds(multiply_add));
#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
  printf("%.0f %.0f\n", 2 * operations / best_seconds(dot_bfloat16s), 4 * operations / best_seconds(dot_bytes));
#else
  printf("0 0\n");
#endif
}
