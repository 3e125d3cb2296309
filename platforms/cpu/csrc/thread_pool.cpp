#include "thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <thread>

#include "context.h"

namespace hotshoe {
namespace {

// Long enough to span the Python between two steps; waking a sleeper costs tens of microseconds.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kPausesPerYield = 1024;

void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins for some microseconds at most, then offers the core to whoever else wants it.
template <typename Ready>
bool spin(Ready ready) {
  for (int i = 0; i < kPausesPerYield; ++i) {
    if (ready()) return true;
    pause();
  }
  std::this_thread::yield();
  return false;
}

std::atomic<ThreadPool*>& current_pool() {
  // None is ever destroyed, since its threads outlive main(). A forked child has none of them and starts afresh.
  static std::atomic<ThreadPool*> pool = [] {
    pthread_atfork(nullptr, nullptr, ThreadPool::replace_shared);
    return new ThreadPool;
  }();
  return pool;
}

}  // namespace

ThreadPool& ThreadPool::shared() { return *current_pool(); }

void ThreadPool::replace_shared() { current_pool() = new ThreadPool; }

void ThreadPool::run(int threads, int64_t count, Task task, const void* closure) {
  threads = std::min(threads, kMostThreads);
  for (; threads_ < threads; ++threads_) {
    std::thread worker(&ThreadPool::work, this, threads_);
#if defined(__linux__)
    pthread_setname_np(worker.native_handle(), ("hotshoe-" + std::to_string(threads_)).c_str());  // for _numa.py
#endif
    worker.detach();
  }
  const auto start = std::chrono::steady_clock::now();
  const Job job = {task, closure, threads};
  for (int thread = 0; thread < threads; ++thread) {
    const uint64_t first = divide_up(count * thread, threads), end = divide_up(count * (thread + 1), threads);
    stretches_[thread].job = job;
    stretches_[thread].bounds.store(first << 32 | end, std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);  // a worker that is falling asleep sees its tasks, or is seen
  if (sleepers_.load() > 0) {
    const std::lock_guard lock(sleep_);
    wake_.notify_all();
  }
  handed_out_ += count - run_tasks(job, 0);
  while (!spin([&] { return done_.load(std::memory_order_acquire) == handed_out_; })) {
  }
  totals_.jobs += 1;
  totals_.nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

bool ThreadPool::Stretch::has_tasks() const {
  const uint64_t seen = bounds.load();
  return seen >> 32 < static_cast<uint32_t>(seen);
}

int64_t ThreadPool::Stretch::claim(bool first) {
  for (uint64_t seen = bounds.load(); seen >> 32 < static_cast<uint32_t>(seen);) {
    const uint64_t rest = first ? seen + (uint64_t{1} << 32) : seen - 1;
    if (bounds.compare_exchange_weak(seen, rest)) return first ? seen >> 32 : static_cast<uint32_t>(rest);
  }
  return -1;
}

void ThreadPool::work(int thread) {
  for (;;) {
    wait_for_tasks(thread);
    const int64_t task = stretches_[thread].claim(true);
    if (task < 0) continue;
    // The job cannot end, and so cannot be replaced, before this task is counted as done.
    const Job job = stretches_[thread].job;
    job.task(job.closure, task, thread);
    done_.fetch_add(1 + run_tasks(job, thread), std::memory_order_release);
  }
}

// Returns how many it ran, once none is left to claim.
int64_t ThreadPool::run_tasks(const Job& job, int thread) {
  int64_t ran = 0;
  for (int i = 0; i < job.threads; ++i) {
    Stretch& stretch = stretches_[(thread + i) % job.threads];
    for (int64_t task; (task = stretch.claim(i == 0)) >= 0; ++ran) job.task(job.closure, task, thread);
  }
  return ran;
}

void ThreadPool::wait_for_tasks(int thread) {
  const auto ready = [&] { return stretches_[thread].has_tasks(); };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    if (spin(ready)) return;
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(sleep_);
  ++sleepers_;
  // Any job ends the sleep, even one that is over by the time we look: the next is then moments away.
  if (!ready()) wake_.wait(lock);
  --sleepers_;
}

}  // namespace hotshoe
