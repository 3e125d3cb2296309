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
  struct Job {
    Task task;
    const void* closure;
    int threads;
  };
  // All that a thread needs is in one cache line of its own, since fetching one from a far core takes 150 ns.
  struct alignas(64) Stretch {
    std::atomic<uint64_t> bounds;  // its first task in the high half, and its end in the low half
    Job job;

    bool has_tasks() const;
    // Returns the first or the last task, or -1 if there is none.
    int64_t claim(bool first);
  };
  static constexpr int kMostThreads = 1024;

  void work(int thread);
  int64_t run_tasks(const Job& job, int thread);
  void wait_for_tasks(int thread);

  Stretch stretches_[kMostThreads] = {};
  alignas(64) std::atomic<int64_t> done_{0};  // tasks that workers have ever finished
  alignas(64) int64_t handed_out_ = 0;        // and that they have ever claimed

  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex sleep_, turn_;
  std::condition_variable wake_;
  int threads_ = 1;
  alignas(64) Totals totals_ = {};
};

}  // namespace hotshoe
