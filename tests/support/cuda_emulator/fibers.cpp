// Runs a grid block by block. A thread runs until it must wait, and a warp as far as it can, in a
// random order, so that a missing barrier gives a wrong result.
#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kMaxThreads = 1024, kStackBytes = 1 << 16;
// The limits of the supported GPUs with the least shared memory. With few multiprocessors, small
// test images reach the tile sizes of large images.
constexpr unsigned kDefaultSharedBytes = 48 << 10, kMaxSharedBytes = 99 << 10;
constexpr int kMultiprocessorCount = 4;

enum class State { Ready, AtBarrier, AtCollective, Done };

struct Fiber {
  jmp_buf context;
  State state;
  std::unique_ptr<char[]> stack;
};

Fiber fibers[kMaxThreads];
void* collective_operands[kMaxThreads];
void (*collective_functions[kMaxThreads])(void* const*);
bool pending_vote, barrier_vote;
jmp_buf scheduler;
const std::function<void()>* thread_body;
alignas(128) char shared[kMaxSharedBytes + 1024];
std::size_t shared_size;
std::map<const void*, unsigned> shared_limits;
std::mt19937 generator;
std::mutex grid_mutex;

thread_local std::string error_message;
thread_local int current_device = -1;
std::string dropped_file;
int dropped_line = 0;

void suspend_fiber(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.context)) _longjmp(scheduler, 1);
}

// setcontext makes a system call, so it only starts a fiber; later switches are jumps.
void resume_fiber(unsigned thread) {
  threadIdx.x = thread;
  Fiber& fiber = fibers[thread];
  if (_setjmp(scheduler)) return;
  if (fiber.stack) _longjmp(fiber.context, 1);
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(
      &start,
      [] {
        for (;; suspend_fiber(State::Done)) (*thread_body)();
      },
      0);
  setcontext(&start);
}

unsigned count_fibers(State state, unsigned first, unsigned count) {
  return std::count_if(fibers + first, fibers + first + count,
                       [&](const Fiber& fiber) { return fiber.state == state; });
}

// Each returns false on a deadlock.
bool run_warp(unsigned first) {
  for (;;) {
    const unsigned start = generator(), step = generator() | 1;
    for (unsigned i = 0; i < 32; ++i) {
      const unsigned thread = first + (start + i * step) % 32;
      if (fibers[thread].state == State::Ready) resume_fiber(thread);
    }
    const unsigned waiting_count = count_fibers(State::AtCollective, first, 32);
    if (waiting_count < 32) return waiting_count == 0;
    collective_functions[first](collective_operands + first);
    for (unsigned i = 0; i < 32; ++i) fibers[first + i].state = State::Ready;
  }
}

bool run_block() {
  // NaN, or else a large number, since a kernel may recover from NaN.
  std::memset(shared, blockIdx.x % 2 ? 0xff : 0x5b, shared_size);
  std::vector<unsigned> warps(blockDim.x / 32);
  std::iota(warps.begin(), warps.end(), 0);
  for (;;) {
    barrier_vote = std::exchange(pending_vote, false);
    for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].state = State::Ready;
    std::shuffle(warps.begin(), warps.end(), generator);
    for (const unsigned warp : warps) {
      if (!run_warp(32 * warp)) return false;
    }
    const unsigned waiting_count = count_fibers(State::AtBarrier, 0, blockDim.x);
    if (waiting_count < blockDim.x) return waiting_count == 0;
  }
}

}  // namespace

// What tests read and set through ctypes.
#pragma GCC visibility push(default)
extern "C" {
std::uintptr_t emulator_last_stream;
int emulator_last_device, emulator_launch_count;
int emulator_launch_status;  // unless 0, the error of every launch
void emulator_drop_barrier(const char* file, int line) { dropped_file = file, dropped_line = line; }
}
#pragma GCC visibility pop

cudaError_t run_grid(const cudaLaunchConfig_t& config, const void* kernel,
                     const std::function<void()>& run_thread) {
  const std::lock_guard lock(grid_mutex);
  emulator_last_stream = reinterpret_cast<std::uintptr_t>(config.stream);
  emulator_last_device = current_device;
  ++emulator_launch_count;
  gridDim = config.gridDim, blockDim = config.blockDim, shared_size = config.dynamicSmemBytes;
  thread_body = &run_thread;
  error_message.clear();
  if (emulator_launch_status) return cudaError_t(emulator_launch_status);
  if (!gridDim.x || blockDim.x > kMaxThreads || blockDim.x % 32 ||
      shared_size > std::max(kDefaultSharedBytes, shared_limits[kernel])) {
    error_message = "invalid launch";
    return cudaErrorLaunchFailure;
  }
  std::vector<unsigned> blocks(gridDim.x);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), generator);
  char* const guard = shared + shared_size;
  std::fill_n(guard, 1024, 0x6d);
  for (const unsigned block : blocks) {
    blockIdx.x = block;
    if (!run_block()) error_message = "deadlock: not all threads reached a barrier or collective";
    if (std::count(guard, guard + 1024, 0x6d) < 1024) error_message = "write past shared memory";
    if (error_message.empty()) continue;
    for (Fiber& fiber : fibers) fiber.stack.reset();
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

cudaError_t set_shared_limit(const void* kernel, int byte_count) {
  const std::lock_guard lock(grid_mutex);
  shared_limits[kernel] = std::min<unsigned>(byte_count, kMaxSharedBytes);
  return cudaSuccess;
}

bool synchronize_block(const char* file, int line, bool vote) {
  if (file && line == dropped_line && std::string_view(file).ends_with(dropped_file)) return false;
  pending_vote |= vote;
  suspend_fiber(State::AtBarrier);
  return barrier_vote;
}

void* get_shared_bytes(std::size_t byte_count) {
  if (byte_count > shared_size) error_message = "the launch has too little shared memory";
  return shared;
}

void synchronize_warp(void* operands, void (*combine)(void* const*)) {
  collective_operands[threadIdx.x] = operands;
  collective_functions[threadIdx.x] = combine;
  suspend_fiber(State::AtCollective);
}

}  // namespace emulator

cudaError_t cudaSetDevice(int device) {
  emulator::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = emulator::current_device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const bool is_count = attribute == cudaDevAttrMultiProcessorCount;
  *value = is_count ? emulator::kMultiprocessorCount : emulator::kMaxSharedBytes;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return emulator::error_message.c_str(); }
