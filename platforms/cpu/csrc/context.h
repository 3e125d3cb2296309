// What one engine's kernels run with: a share of the thread pool, and scratch memory.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#include "thread_pool.h"

namespace hotshoe {

constexpr int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

class Context {
 public:
  explicit Context(int threads) : threads_(threads) {}

  int threads() const { return threads_; }

  // Hold this while running kernels. They keep to one pool, even if it is replaced meanwhile.
  std::unique_lock<std::mutex> take_turn() {
    pool_ = &ThreadPool::shared();
    return pool_->take_turn();
  }

  // Uninitialised memory that lasts until the next call. Keep offsets into it multiples of 16 floats.
  float* scratch(int64_t floats) {
#if defined(__SANITIZE_ADDRESS__)
    scratch_floats_ = -1;  // an exact fit each time, so that an overrun is seen
#endif
    if (floats > scratch_floats_) {
      scratch_floats_ = -1;
      scratch_.reset();
      void* memory = nullptr;
      if (posix_memalign(&memory, 64, floats * sizeof(float))) throw std::bad_alloc();
      scratch_.reset(static_cast<float*>(memory));
      scratch_floats_ = floats;
    }
    return scratch_.get();
  }

  // Calls body(task, thread) for every task below `count`.
  template <typename Body>
  void for_tasks(int64_t count, const Body& body) {
    if (count <= 1 || threads_ == 1) {
      for (int64_t task = 0; task < count; ++task) body(task, 0);
      return;
    }
    const auto call = [](const void* closure, int64_t task, int thread) {
      (*static_cast<const Body*>(closure))(task, thread);
    };
    pool_->run(threads_, count, call, &body);
  }

  // Calls body(task, thread, alone) for every task. With `alone`, a task can call kernels on its own thread.
  template <typename Body>
  void for_tasks_alone(int64_t count, const Body& body) {
    while (static_cast<int>(alone_.size()) < threads_) alone_.push_back(std::make_unique<Context>(1));
    std::atomic<bool> has_failed{false};
    std::exception_ptr failure;
    for_tasks(count, [&](int64_t task, int thread) {
      try {
        body(task, thread, *alone_[thread]);
      } catch (...) {
        if (!has_failed.exchange(true)) failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
  }

  // Calls body(row) for every row, in tasks large enough to be worth handing to another thread.
  template <typename Body>
  void for_rows(int64_t rows, int64_t values_per_row, const Body& body) {
    int64_t tasks = divide_up(rows * std::max<int64_t>(values_per_row, 1), kValuesPerTask);
    tasks = std::min(rows, tasks > threads_ ? round_up(tasks, threads_) : tasks);
    for_tasks(tasks, [&](int64_t task, int) {
      for (int64_t row = rows * task / tasks, end = rows * (task + 1) / tasks; row < end; ++row) body(row);
    });
  }

 private:
  static constexpr int64_t kValuesPerTask = 16384;

  struct Free {
    void operator()(float* memory) const { std::free(memory); }
  };

  int threads_;
  ThreadPool* pool_ = nullptr;
  std::unique_ptr<float, Free> scratch_;
  int64_t scratch_floats_ = -1;
  std::vector<std::unique_ptr<Context>> alone_;
};

}  // namespace hotshoe
