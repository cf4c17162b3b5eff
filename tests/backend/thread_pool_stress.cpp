// Concurrent, nested, failing and interrupted jobs, for ThreadSanitizer: see `make release-check`.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "cpu/runtime/scratch.h"
#include "cpu/runtime/thread_pool.h"

using namespace maxmorph;

namespace {

struct TaskError {};
struct Interrupt {};

std::atomic<bool> interrupt_is_pending{false};

void require(bool condition, const char* description) {
  if (condition) return;
  std::printf("failed: %s\n", description);
  std::abort();
}

// The accesses are not atomic, so only the pool orders the caller's and the tasks'.
void test_nested_tasks(Size rows, Size columns) {
  std::vector<int> visits(rows * columns, 1);
  const Schedule schedule = (rows + columns) % 2 ? Schedule::Contiguous : Schedule::Interleaved;
  parallel_for(
      rows,
      [&](Size row) {
        const Scratch scratch(columns * sizeof(int));
        parallel_for(columns,
                     [&](Size x) { scratch.as<int>()[x] = visits[row * columns + x] + 1; });
        std::copy_n(scratch.as<int>(), columns, visits.begin() + row * columns);
        std::this_thread::yield();
      },
      schedule);
  require(std::count(visits.begin(), visits.end(), 2) == rows * columns, "each task runs once");
}

template <class Error, class Task>
bool throws(Size count, const Task& task) {
  try {
    parallel_for(count, task);
  } catch (const Error&) {
    return true;
  }
  return false;
}

void test_failing_tasks() {
  const auto task = [](Size outer) {
    parallel_for(4, [&](Size inner) {
      std::this_thread::yield();
      if (outer > 2 && inner == 2) throw TaskError{};
    });
  };
  require(throws<TaskError>(16, task), "the caller gets a task's own exception");
}

void test_interrupted_tasks() {
  interrupt_is_pending = true;
  const auto task = [](Size) {
    for (;; std::this_thread::yield()) check_interrupt();
  };
  require(throws<Interrupt>(8, task), "an interrupt ends all tasks");
}

void run_rounds(int rounds) {
  for (int round = 0; round < rounds; ++round) {
    if (round % 7 == 0) set_thread_count(1 + round % 5);
    test_nested_tasks(1 + round % 9, 1 + round % 13);
    if (round % 3 == 0) test_failing_tasks();
    // Long enough for the workers to stop spinning.
    if (round % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

}  // namespace

int main() {
  set_interrupt_poll(pthread_self(), [] {
    if (interrupt_is_pending.exchange(false)) throw Interrupt{};
  });
  for (int callers : {0, 1, 3}) {
    std::vector<std::jthread> caller_threads;
    for (int caller = 0; caller < callers; ++caller) caller_threads.emplace_back(run_rounds, 1500);
    for (int repetition = 0; repetition < 3; ++repetition) {
      run_rounds(500);
      set_thread_count(4);
      test_interrupted_tasks();
    }
  }
  std::puts("no race");
}
