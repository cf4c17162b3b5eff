// One process-wide pool of threads, which a forked child replaces with its own.
#pragma once

#include <pthread.h>

#include "core/view.h"

namespace maxmorph {

int get_thread_count();
void set_thread_count(int count);

// Has `thread` call `poll` about ten times a second while it runs tasks. What that throws ends the
// call. In a forked child the thread that forked takes over.
void set_interrupt_poll(pthread_t thread, void (*poll)());

// Throws if the call is to end, by an interrupt or another task's exception. It runs before each
// task, and a loop that may take a tenth of a second within one should call it too.
void check_interrupt();

// Allocates the calling thread's own variables. glibc would do that at their first use, which may
// be to report a lack of memory, and it ends the process if it fails.
void prepare_thread();

// Interleaved threads take the next task from one queue. Contiguous ones start with equal ranges of
// tasks and then help with the others' ranges, so that consecutive calls over the same data find it
// in the same core's cache, and adjacent tasks rarely write to one cache line at the same time.
enum class Schedule { Interleaved, Contiguous };

void run_tasks(Size count, void (*run)(const void* context, Size task), const void* context,
               Schedule schedule);

// Calls task(0) ... task(count - 1) in any order and rethrows the first exception. A call made
// while the pool is busy, whether nested or from another thread, runs on its own thread.
template <class Task>
void parallel_for(Size count, const Task& task, Schedule schedule = Schedule::Interleaved) {
  run_tasks(
      count, [](const void* context, Size index) { (*static_cast<const Task*>(context))(index); },
      &task, schedule);
}

}  // namespace maxmorph
