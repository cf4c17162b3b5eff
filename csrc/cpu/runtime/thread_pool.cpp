#include "cpu/runtime/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <utility>

#include "cpu/runtime/scratch.h"

namespace maxmorph {
namespace {

// Waking a sleeping thread costs as much as a small call, so a worker spins for about as long as
// the Python code between two kernels of a training step takes.
constexpr std::chrono::microseconds kSpinTime{500};

constexpr std::chrono::milliseconds kPollPeriod{100};
// An upper bound on what prepare_thread() allocates.
constexpr Size kStartupBytes = 1 << 20;

std::atomic<int> thread_count{1};

pthread_t polling_thread;
void (*interrupt_poll)() = nullptr;
std::chrono::steady_clock::time_point next_poll;

struct Job;
thread_local Job* outermost_job = nullptr;

// Unwinds a task whose outermost job has already failed. The caller gets that job's error instead.
struct Cancelled {};

// The tasks of one range that have not started.
struct alignas(64) TaskQueue {
  Size next, end;
};
constexpr int kMaxQueues = 64;

struct Job {
  void (*run)(const void*, Size);
  const void* context;
  std::span<TaskQueue> queues;
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  template <class Body>
  void run_guarded(Body body) noexcept {
    Job* const enclosing_job = outermost_job;
    if (!enclosing_job) outermost_job = this;
    try {
      body();
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
    outermost_job = enclosing_job;
  }

  void run_remaining_tasks(int thread_index) noexcept {
    run_guarded([&] {
      for (std::size_t i = 0; i < queues.size(); ++i) {
        TaskQueue& queue = queues[(thread_index + i) % queues.size()];
        for (Size task; !failed && (task = __atomic_fetch_add(&queue.next, 1, __ATOMIC_RELAXED)) <
                                       queue.end;) {
          check_interrupt();
          run(context, task);
        }
      }
    });
  }
};

// Never destroyed: its workers are detached and may outlive main().
class Pool {
 public:
  // Returns false without running any task if the pool is busy with another job.
  bool try_run(Job& job, int worker_count) {
    if (busy_.exchange(true)) return false;
    spawn_workers(worker_count);
    job_ = &job;
    {
      const std::lock_guard lock(mutex_);
      requested_workers_ = worker_count;
      ++generation_;
    }
    wake_.notify_all();
    job.run_remaining_tasks(0);
    // Wait only for workers that have loaded job_, not for those that are still waking up.
    job_ = nullptr;
    while (active_workers_ > 0) {
      std::this_thread::yield();
      if (!job.failed) job.run_guarded(check_interrupt);
    }
    busy_ = false;
    return true;
  }

 private:
  enum class StartupState { Pending, Ready, Failed };

  // If thread creation fails, the existing threads run the tasks.
  void spawn_workers(int worker_count) noexcept {
    for (; spawned_workers_ < worker_count; ++spawned_workers_) {
      startup_state_ = StartupState::Pending;
      try {
        std::thread(&Pool::start_worker, this, spawned_workers_).detach();
      } catch (const std::exception&) {
        return;
      }
      // No task may allocate between the worker's memory probe and its prepare_thread().
      while (startup_state_ == StartupState::Pending) std::this_thread::yield();
      if (startup_state_ == StartupState::Failed) return;
    }
  }

  void start_worker(int worker_index) {
    void* volatile probe = std::malloc(kStartupBytes);
    const bool ready = probe != nullptr;
    std::free(probe);
    if (ready) prepare_thread();
    startup_state_ = ready ? StartupState::Ready : StartupState::Failed;
    if (ready) run_worker_loop(worker_index);
  }

  void run_worker_loop(int worker_index) {
    for (unsigned long seen_generation = 0;;) {
      const auto has_new_job = [&] {
        return generation_ != seen_generation && worker_index < requested_workers_;
      };
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!has_new_job() && std::chrono::steady_clock::now() < deadline)
        std::this_thread::yield();
      if (!has_new_job()) {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, has_new_job);
      }
      seen_generation = generation_;
      ++active_workers_;
      if (Job* job = job_) job->run_remaining_tasks(worker_index + 1);
      --active_workers_;
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<bool> busy_{false};
  std::atomic<Job*> job_{nullptr};
  std::atomic<unsigned long> generation_{0};
  std::atomic<int> requested_workers_{0}, active_workers_{0};
  std::atomic<StartupState> startup_state_{StartupState::Pending};
  int spawned_workers_ = 0;
};

// A forked child has none of the workers, and perhaps a locked mutex, so it abandons the pool.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] {
    pool = new Pool;
    polling_thread = pthread_self();
  });
  return new Pool;
}();

}  // namespace

int get_thread_count() { return thread_count; }
void set_thread_count(int count) { thread_count = std::max(count, 1); }

void set_interrupt_poll(pthread_t thread, void (*poll)()) {
  polling_thread = thread;
  interrupt_poll = poll;
}

void check_interrupt() {
  if (outermost_job && outermost_job->failed) throw Cancelled{};
  if (!interrupt_poll || !pthread_equal(pthread_self(), polling_thread)) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_poll) return;
  next_poll = now + kPollPeriod;
  // A signal handler may call kernels, which are not part of this job.
  Job* const job = std::exchange(outermost_job, nullptr);
  interrupt_poll();
  outermost_job = job;
}

void prepare_thread() {
  Scratch::prepare_thread();
  // This allocates the thread-local variables of the C++ runtime.
  [[maybe_unused]] const volatile int exception_count = std::uncaught_exceptions();
}

void run_tasks(Size count, void (*run)(const void*, Size), const void* context, Schedule schedule) {
  const int worker_count = std::min<Size>(get_thread_count(), count) - 1;
  const int queue_count =
      schedule == Schedule::Contiguous ? std::clamp(worker_count + 1, 1, kMaxQueues) : 1;
  TaskQueue queues[kMaxQueues];
  for (int i = 0; i < queue_count; ++i) {
    queues[i] = {count * i / queue_count, count * (i + 1) / queue_count};
  }
  Job job{run, context, std::span(queues, queue_count)};
  if (worker_count < 1 || !pool->try_run(job, worker_count)) job.run_remaining_tasks(0);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace maxmorph
