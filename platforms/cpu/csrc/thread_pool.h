// The worker threads that every CPU engine in the process shares.

#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace hotshoe {

// Tasks are claimed one at a time, and the caller claims them too. A worker that has lost its core to
// another process therefore delays only the task that it holds. Workers spin briefly between jobs,
// then sleep.
//
// Neighbouring tasks touch neighbouring memory, so each thread has a stretch of them to go through. When that is
// done, it helps with another's from the far end.
class ThreadPool {
 public:
  using Task = void (*)(const void* closure, int64_t task, int thread);

  static ThreadPool& shared();

  // Leaves the shared pool to whoever has its turn, and starts another for later callers.
  static void replace_shared();

  // Hold this while calling `run`.
  std::unique_lock<std::mutex> take_turn() { return std::unique_lock(turn_); }

  // Runs tasks 0 to count - 1 on threads 0 to threads - 1, and returns when all are done. Tasks must not throw.
  void run(int threads, int64_t count, Task task, const void* closure);

  // Over all calls of `run`, each of which ends in a barrier. Any other time in a step is serial.
  struct Totals {
    int64_t jobs, nanoseconds;
  };
  Totals totals() const { return totals_; }

 private:
  struct alignas(64) Stretch {
    std::atomic<uint64_t> bounds;  // its first task in the high half, and its end in the low half
  };
  static constexpr int kMostThreads = 1024;

  void work(int thread);
  void run_tasks(int thread);
  int64_t pick_task(int thread);
  void wait_for_tasks(int thread);

  // The job's thread limit in the high half and its unclaimed tasks in the low half. They share a word so
  // that a slow worker cannot claim from a later job that has no place for it.
  alignas(64) std::atomic<uint64_t> offer_{0};
  Task task_ = nullptr;
  const void* closure_ = nullptr;
  int job_threads_ = 0;
  alignas(64) std::atomic<int64_t> done_{0};
  Stretch stretches_[kMostThreads] = {};

  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex sleep_, turn_;
  std::condition_variable wake_;
  int threads_ = 1;
  alignas(64) Totals totals_ = {};
};

}  // namespace hotshoe
