#include "cpu/runtime/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <utility>

namespace maxmorph {
namespace {

// Enough for the largest block of a maxout net and the spectra of its weights.
constexpr Size kMaxCachedBytes = 48 << 20;

// AddressSanitizer checks the bounds of a block only if it is on the heap, at its exact size.
#ifdef MAXMORPH_EXACT_SCRATCH
constexpr bool kExact = true;
#else
constexpr bool kExact = false;
#endif
constexpr std::align_val_t kCacheLine{64};

// Uses mmap, since large aligned blocks fragment glibc's heap to twice their size.
void* allocate(Size bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return data;
}

// One thread's free blocks, the most recently used first.
struct BlockCache {
  struct Block {
    void* data = nullptr;
    Size capacity = 0;
  };
  std::array<Block, 32> blocks;

  ~BlockCache() {
    for (Block& block : blocks) release(block);
  }

  static void release(Block& block) {
    if (block.data) munmap(block.data, block.capacity);
    block = {};
  }

  void* acquire(Size capacity) {
    const auto found = std::find_if(blocks.begin(), blocks.end(),
                                    [&](const Block& block) { return block.capacity == capacity; });
    if (found == blocks.end()) return allocate(capacity);
    std::rotate(found, found + 1, blocks.end());
    return std::exchange(blocks.back(), {}).data;
  }

  void insert(Block newest) {
    release(blocks.back());
    blocks.back() = newest;
    std::rotate(blocks.begin(), blocks.end() - 1, blocks.end());
    Size cached_bytes = 0;
    for (Block& block : blocks) {
      if (cached_bytes + block.capacity > kMaxCachedBytes) release(block);
      cached_bytes += block.capacity;
    }
  }
};

thread_local BlockCache cache;

// Powers of two let similar requests share a block; pages that stay untouched cost nothing.
Size compute_capacity(Size bytes) {
  return bytes > kMaxCachedBytes ? bytes : std::bit_ceil<std::size_t>(std::max<Size>(bytes, 4096));
}

}  // namespace

Scratch::Scratch(Size bytes) : capacity_(compute_capacity(bytes)) {
  data_ = kExact ? operator new(bytes, kCacheLine) : cache.acquire(capacity_);
}

Scratch::~Scratch() {
  kExact ? operator delete(data_, kCacheLine) : cache.insert({data_, capacity_});
}

void Scratch::prepare_thread() { cache.insert({}); }

}  // namespace maxmorph
