#include "thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <thread>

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

int64_t unclaimed(uint64_t offer) { return static_cast<uint32_t>(offer); }

bool open_to(uint64_t offer, int thread) { return unclaimed(offer) > 0 && thread < static_cast<int>(offer >> 32); }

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
  task_ = task;
  closure_ = closure;
  job_threads_ = threads;
  for (int thread = 0; thread < threads; ++thread) {
    const uint64_t first = count * thread / threads, end = count * (thread + 1) / threads;
    stretches_[thread].bounds.store(first << 32 | end, std::memory_order_relaxed);
  }
  done_.store(0, std::memory_order_relaxed);
  offer_.store(static_cast<uint64_t>(threads) << 32 | static_cast<uint64_t>(count));
  if (sleepers_.load() > 0) {
    const std::lock_guard lock(sleep_);
    wake_.notify_all();
  }
  run_tasks(0);
  while (!spin([&] { return done_.load(std::memory_order_acquire) == count; })) {
  }
  totals_.jobs += 1;
  totals_.nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

void ThreadPool::work(int thread) {
  for (;;) {
    wait_for_tasks(thread);
    run_tasks(thread);
  }
}

void ThreadPool::run_tasks(int thread) {
  uint64_t offer = offer_.load();
  while (open_to(offer, thread)) {
    if (!offer_.compare_exchange_weak(offer, offer - 1)) continue;
    // The job cannot end, and so cannot be replaced, before this task is counted as done.
    task_(closure_, pick_task(thread), thread);
    done_.fetch_add(1, std::memory_order_release);
    offer = offer_.load();
  }
}

// The caller has claimed a task, so some stretch still has one.
int64_t ThreadPool::pick_task(int thread) {
  for (int owner = thread;; owner = (owner + 1) % job_threads_) {
    std::atomic<uint64_t>& bounds = stretches_[owner].bounds;
    for (uint64_t seen = bounds.load(); seen >> 32 < static_cast<uint32_t>(seen);) {
      const uint64_t rest = owner == thread ? seen + (uint64_t{1} << 32) : seen - 1;
      if (bounds.compare_exchange_weak(seen, rest)) return owner == thread ? seen >> 32 : static_cast<uint32_t>(rest);
    }
  }
}

void ThreadPool::wait_for_tasks(int thread) {
  const auto ready = [&] { return open_to(offer_.load(), thread); };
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
