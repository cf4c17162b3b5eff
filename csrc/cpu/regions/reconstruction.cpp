// Grey reconstruction: a bounded number of vectorized raster sweeps, then a priority queue that
// completes the remaining pixels from the highest value down, raising each at most once.
#include <bit>
#include <limits>
#include <utility>
#include <vector>

#include "cpu/regions/kernels.h"
#include "cpu/regions/regions.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph::regions {
namespace {

constexpr Size kPixelsPerChunk = 1 << 12;
constexpr Size kMinPixelsPerBand = 1 << 15;
constexpr Size kReadsPerInterruptCheck = 1 << 20;
constexpr int kMaxSweepCount = 24;

// A monotone priority queue with base-256 digits: no key may be below the last one popped. An
// entry moves at most once for each byte of its key.
class RadixHeap {
 public:
  struct Entry {
    std::uint64_t key;
    Size pixel;
  };

  explicit RadixHeap(int key_bytes) : buckets_(256 * key_bytes) {}

  void push(Entry entry) {
    const int level = (63 - std::countl_zero((entry.key ^ minimum_) | 1)) / 8;
    const int bucket = 256 * level + (entry.key >> 8 * level & 255);
    buckets_[bucket].push_back(entry);
    occupied_[bucket / 64] |= Word{1} << bucket % 64;
    occupied_words_ |= 1u << bucket / 64;
  }

  // Returns the bucket of the lowest key, or null. The caller must empty it. It may push entries
  // of that key directly.
  std::vector<Entry>* pop_bucket() {
    while (occupied_words_) {
      const int word = std::countr_zero(occupied_words_);
      const int index = 64 * word + std::countr_zero(occupied_[word]);
      if ((occupied_[word] &= occupied_[word] - 1) == 0) occupied_words_ &= occupied_words_ - 1;
      std::vector<Entry>& bucket = buckets_[index];
      minimum_ = bucket[0].key;
      if (index < 256 || bucket.size() == 1) return &bucket;
      for (const Entry& entry : bucket) minimum_ = std::min(minimum_, entry.key);
      for (const Entry& entry : bucket) push(entry);
      bucket.clear();
      // Otherwise each bucket would keep its greatest size.
      if (bucket.capacity() > kMaxIdleCapacity) std::vector<Entry>().swap(bucket);
    }
    return nullptr;
  }

 private:
  static constexpr std::size_t kMaxIdleCapacity = 1024;
  std::vector<std::vector<Entry>> buckets_;
  Word occupied_[32] = {};
  std::uint32_t occupied_words_ = 0;
  std::uint64_t minimum_ = 0;
};

// Higher values get lower keys.
template <class T>
std::uint64_t to_key(T value) {
  if constexpr (std::is_integral_v<T>) {
    return std::numeric_limits<T>::max() - value;
  } else {
    using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
    constexpr Bits kMagnitude = ~Bits{0} >> 1;
    // The addition turns -0 into +0.
    const Bits bits = std::bit_cast<Bits>(value + T{0});
    return bits > kMagnitude ? bits : bits ^ kMagnitude;
  }
}

template <class T>
void propagate_by_priority(const ReconstructionKernels& kernels, const GeodesicDilation& dilation,
                           Span pixels) {
  T* const values = static_cast<T*>(dilation.values);
  const T* const mask = static_cast<const T*>(dilation.mask);
  const std::span offsets(dilation.offsets, dilation.offset_count);
  const Scratch memory(std::max<Size>(kPixelsPerChunk, offsets.size()) * sizeof(Size));
  Size* const found = memory.as<Size>();
  RadixHeap heap(sizeof(T));
  for (Size begin = pixels.begin; begin < pixels.end; begin += kPixelsPerChunk) {
    check_interrupt();
    const Span chunk{begin, std::min(begin + kPixelsPerChunk, pixels.end)};
    for (const Size pixel : std::span(found, kernels.find_sources(dilation, chunk, found))) {
      heap.push({to_key(values[pixel]), pixel});
    }
  }
  Size read_count = 0;
  while (std::vector<RadixHeap::Entry>* bucket = heap.pop_bucket()) {
    while (!bucket->empty()) {
      if ((read_count += offsets.size()) > kReadsPerInterruptCheck)
        read_count = 0, check_interrupt();
      const auto [key, pixel] = bucket->back();
      bucket->pop_back();
      const T value = values[pixel];
      // A source that was raised after it was queued has spread its final value already.
      if (to_key(value) != key) continue;
      Size count = 0;
      for (const Size offset : offsets) {
        const Size target = found[count] = pixel + offset;
        count += (values[target] < value) & (values[target] < mask[target]);
      }
      for (const Size target : std::span(found, count)) {
        if (mask[target] >= value) {
          values[target] = value;
          bucket->push_back({key, target});
        } else {
          heap.push({to_key(values[target] = mask[target]), target});
        }
      }
    }
  }
}

// Sweeps forward and backward in turn. Returns whether the reconstruction is complete.
bool run_sweeps(const ReconstructionKernels& kernels, void* values, const void* mask,
                Size item_size, Span pixels, std::span<const Size> offsets) {
  const Scratch memory(2 * (offsets.size() + 1) * sizeof(Size));
  GeodesicDilation dilations[2];
  Size max_offset = 1;
  for (const bool is_backward : {false, true}) {
    Size* const sources = memory.as<Size>() + is_backward * offsets.size();
    GeodesicDilation& dilation = dilations[is_backward] = {values, mask, sources, 0, false};
    for (const Size offset : offsets) {
      const Size distance = is_backward ? -offset : offset;
      if (distance == 1) dilation.connects_columns = true;
      if (distance > 1) sources[dilation.offset_count++] = -offset;
      max_offset = std::max(max_offset, distance);
    }
  }
  // Bands run in parallel. They read the gaps between them, which are swept afterwards.
  const Size gap = round_up(max_offset, kSweepAlignment);
  const Size band_count =
      std::clamp<Size>(pixels.size() / std::max(8 * gap, kMinPixelsPerBand), 1, get_thread_count());
  const Split bands{pixels.size(), round_up(divide_up(pixels.size(), band_count), kSweepAlignment)};
  const Size chunk_size =
      round_up(divide_up(16 * kReadsPerInterruptCheck, offsets.size()), kSweepAlignment);
  std::vector<Size> changed_counts(bands.count());
  for (int sweep = 0, idle_count = 0; sweep < kMaxSweepCount; ++sweep) {
    const bool is_backward = sweep % 2;
    const auto sweep_range = [&](Size begin, Size end) {
      const Split chunks{end - begin, chunk_size};
      Size count = 0;
      for (Size i = 0; i < chunks.count(); ++i) {
        if (i > 0) check_interrupt();
        const Span chunk = chunks[is_backward ? chunks.count() - 1 - i : i];
        count += kernels.sweep[is_backward](
            dilations[is_backward],
            {pixels.begin + begin + chunk.begin, pixels.begin + begin + chunk.end});
      }
      return count;
    };
    const auto get_gap_end = [&](Size band) {
      return std::min(bands[band].begin + (band > 0 ? gap : 0), bands[band].end);
    };
    parallel_for(bands.count(), [&](Size band) {
      changed_counts[band] = sweep_range(get_gap_end(band), bands[band].end);
    });
    Size changed_count = 0;
    for (Size band = 0; band < bands.count(); ++band) {
      changed_count += changed_counts[band] + sweep_range(bands[band].begin, get_gap_end(band));
    }
    idle_count = changed_count ? 0 : idle_count + 1;
    if (idle_count == 2) return true;
    // The queue is faster once few vectors change.
    if (sweep > 0 && changed_count && changed_count < pixels.size() * item_size / 1024) break;
  }
  return false;
}

}  // namespace

void reconstruct_by_dilation(void* values, const void* mask, DType dtype, Span pixels,
                             std::span<const Size> offsets) {
  if (offsets.empty()) return;
  const ReconstructionKernels& kernels = get_reconstruction_kernels(dtype);
  const auto run = [&]<class T>(T, DType expected) {
    if (dtype != expected || run_sweeps(kernels, values, mask, sizeof(T), pixels, offsets)) return;
    propagate_by_priority<T>(kernels, {values, mask, offsets.data(), Size(offsets.size()), false},
                             pixels);
  };
  run(std::uint8_t{}, DType::U8), run(std::uint16_t{}, DType::U16);
  run(float{}, DType::F32), run(double{}, DType::F64);
}

}  // namespace maxmorph::regions
