// The inner loops of the rank filters.
#include "core/morphology.h"
#include "cpu/simd/morphology.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

// Both results are unspecified in a lane where either operand is NaN.
template <class V>
MAXMORPH_INLINE inline void exchange(V a, V b, V& minimum, V& maximum) {
  minimum = select_extremum<true>(a, b);
  maximum = select_extremum<false>(a, b);
}

// Batcher's odd-even merge, of every `Step`-th value. The compiler removes what is not used.
template <int CountA, int CountB, int Step = 1, class V>
MAXMORPH_INLINE inline void merge(const V* a, const V* b, V* merged) {
  constexpr int kCount = CountA + CountB, kOdd = CountA / 2 + CountB / 2, kEven = kCount - kOdd;
  if constexpr (CountA == 0 || CountB == 0) {
    MAXMORPH_UNROLL
    for (int i = 0; i < kCount; ++i) merged[i] = (CountA ? a : b)[i * Step];
  } else if constexpr (kCount == 2) {
    exchange(a[0], b[0], merged[0], merged[1]);
  } else {
    V even[kEven], odd[kOdd];
    merge<(CountA + 1) / 2, (CountB + 1) / 2, 2 * Step>(a, b, even);
    merge<CountA / 2, CountB / 2, 2 * Step>(CountA > 1 ? a + Step : a, CountB > 1 ? b + Step : b,
                                            odd);
    merged[0] = even[0];
    merged[kCount - 1] = kEven > kOdd ? even[kEven - 1] : odd[kOdd - 1];
    MAXMORPH_UNROLL
    for (int i = 0; i < (kCount - 1) / 2; ++i) {
      exchange(odd[i], even[i + 1], merged[2 * i + 1], merged[2 * i + 2]);
    }
  }
}

template <class T, int Count>
MAXMORPH_INLINE inline void load_sorted(const char* source, Size step, Vector<T>* sorted) {
  if constexpr (Count == 1) {
    sorted[0] = load_vector<T>(source);
#if defined(__AVX2__)
    asm("" : "+v"(sorted[0]));  // or GCC loads it again for the second use
#endif
  } else {
    Vector<T> first[Count / 2], second[Count - Count / 2];
    load_sorted<T, Count / 2>(source, step, first);
    load_sorted<T, Count - Count / 2>(source + Count / 2 * step, step, second);
    merge<Count / 2, Count - Count / 2>(first, second, sorted);
  }
}

// The median of `Side` sorted values and the Side + 1 sorted `candidates`.
template <int Side, class V>
MAXMORPH_INLINE inline V select_median(const V* candidates, const V* row) {
  V median = candidates[Side];
  MAXMORPH_UNROLL
  for (int i = 0; i < Side; ++i) {
    median =
        select_extremum<true>(median, select_extremum<false>(candidates[Side - 1 - i], row[i]));
  }
  return median;
}

// The network of cpu/morphology/selection_network.h for four rows of outputs, held in registers.
template <class T, int Side>
void filter_square_median(const RankTile& shared_tile, NextRows next_rows) {
  using V = Vector<T>;
  constexpr int kSharedCount = Side * (Side - 1), kFirstCandidate = Side * Side / 2 - Side;
  const RankTile tile = shared_tile;
  const Size last = max<Size>(tile.row_bytes - kVectorBytes, 0);
  for (Size y = 0; y < tile.row_count; y += 4) {
    // Rows beyond the tile go to its last row, which is written after them.
    char* results[4];
    for (int i = 0; i < 4; ++i)
      results[i] = tile.result + min(y + i, tile.row_count - 1) * tile.result_pitch;
    for (Size next = 0; next < tile.row_bytes; next += kVectorBytes) {
      const Size x = min(next, last);
      const char* source = tile.source + y * tile.source_pitch + x;
      if (next_rows.pitch && next % kCacheLineBytes == 0) {
        MAXMORPH_UNROLL
        for (int i = 0; i < 4; ++i) {
          const std::uintptr_t address = next_rows.address + (y + i) * next_rows.pitch + x;
          __builtin_prefetch(reinterpret_cast<char*>(address), 0, 2);
          __builtin_prefetch(results[i] + x + 4 * tile.result_pitch, 1, 2);
        }
      }
      V rows[Side + 3][Side], pairs[(Side + 1) / 2][2 * Side], medians[4];
      const auto sort_row = [&](int i) MAXMORPH_INLINE {
        load_sorted<T, Side>(source + i * tile.source_pitch, tile.pixel_bytes, rows[i]);
      };
      MAXMORPH_UNROLL
      for (int i = 0; i < (Side + 1) / 2; ++i) {
        sort_row(2 * i + 1);
        sort_row(2 * i + 2);
        merge<Side, Side>(rows[2 * i + 1], rows[2 * i + 2], pairs[i]);
        // These pairs complete the rows that two outputs share.
        if (const int half = i - (Side - 3) / 2; half >= 0) {
          V shared[kSharedCount];
          if constexpr (Side == 5) merge<10, 10>(pairs[half], pairs[half + 1], shared);
          const V* candidates = (Side == 5 ? shared : pairs[half]) + kFirstCandidate;
          if (half == 0) sort_row(0);
          medians[2 * half] = select_median<Side>(candidates, rows[2 * half]);
          if (half == 1) sort_row(Side + 2);
          if (half == 0) sort_row(Side);
          medians[2 * half + 1] = select_median<Side>(candidates, rows[Side + 2 * half]);
        }
      }
      MAXMORPH_UNROLL
      for (int i = 3; i >= 0; --i) store_prefix<T>(results[i] + x, medians[i], tile.row_bytes);
    }
  }
}

template <class T>
void run_exchanges(const SelectionProgram::Exchange* exchanges, Size count, char* slots) {
  constexpr int kVectors = kSlotBytes / kVectorBytes;
  using V = Vector<T>;
  for (Size i = 0; i < count; ++i) {
    const SelectionProgram::Exchange operands = exchanges[i];
    V minima[kVectors], maxima[kVectors];
    MAXMORPH_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      V first = load_vector<T>(slots + operands.first * kSlotBytes + j * kVectorBytes);
      V second = load_vector<T>(slots + operands.second * kSlotBytes + j * kVectorBytes);
#if defined(__AVX2__)
      asm("" : "+v"(first), "+v"(second));
#endif
      exchange(first, second, minima[j], maxima[j]);
    }
    MAXMORPH_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      store_vector<T>(slots + operands.minimum * kSlotBytes + j * kVectorBytes, minima[j]);
    }
    MAXMORPH_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      store_vector<T>(slots + operands.maximum * kSlotBytes + j * kVectorBytes, maxima[j]);
    }
  }
}

struct ExchangeKernel {
  void (*run)(const SelectionProgram::Exchange*, Size, char*);
  KeyMask sign_mask;
};

ExchangeKernel get_exchange_kernel(DType dtype) {
  ExchangeKernel found{};
  dispatch_pixel_type(dtype, [&]<class T>(T) {
    if constexpr (std::is_floating_point_v<T>) {
      found = {run_exchanges<T>, 0};
    } else {
      found = {run_exchanges<Key<T>>, kSignMask<T>};
    }
  });
  return found;
}

// The top bit of each byte.
template <class V>
MAXMORPH_INLINE inline std::uint64_t get_byte_mask(V bytes) {
#if defined(__AVX512F__)
  if constexpr (sizeof bytes == 64) return _mm512_movepi8_mask(reinterpret_cast<__m512i>(bytes));
#endif
#if defined(__AVX2__)
  if constexpr (sizeof bytes == 32) {
    return static_cast<std::uint32_t>(_mm256_movemask_epi8(reinterpret_cast<__m256i>(bytes)));
  }
#endif
  if constexpr (sizeof bytes == 16) {
#if defined(__x86_64__)
    return _mm_movemask_epi8(reinterpret_cast<__m128i>(bytes));
#else
    // The product collects the top bits in its highest byte.
    const auto words = reinterpret_cast<Vector<std::uint64_t>>(bytes) & 0x8080'8080'8080'8080;
    return words[0] * 0x0002'0408'1020'4081 >> 56 | words[1] * 0x0002'0408'1020'4081 >> 56 << 8;
#endif
  }
}

// Of 16 bins.
template <class Count>
struct __attribute__((may_alias)) CumulativeHistogram {
  static constexpr int kPartBytes = kVectorBytes < 32 ? kVectorBytes : 32,
                       kParts = 16 * sizeof(Count) / kPartBytes;
  typedef Count Part __attribute__((vector_size(kPartBytes), may_alias));

  MAXMORPH_INLINE void operator+=(const CumulativeHistogram& other) {
    for (int i = 0; i < kParts; ++i) parts[i] += other.parts[i];
  }
  MAXMORPH_INLINE void operator-=(const CumulativeHistogram& other) {
    for (int i = 0; i < kParts; ++i) parts[i] -= other.parts[i];
  }
  MAXMORPH_INLINE CumulativeHistogram operator-(const CumulativeHistogram& other) const {
    CumulativeHistogram difference = *this;
    difference -= other;
    return difference;
  }
  // The first bin whose count exceeds `rank`, which the last one's must.
  MAXMORPH_INLINE unsigned find_bin(Count rank) const {
    std::uint64_t mask = 0;
    for (int i = 0; i < kParts; ++i) mask |= get_byte_mask(parts[i] <= rank) << (i * kPartBytes);
    return __builtin_ctzll(~mask) / sizeof(Count);
  }

  Part parts[kParts];
};

// The cumulative histogram of a single value in each bin.
template <class Count>
struct UnitHistograms {
  constexpr UnitHistograms() {
    for (int value = 0; value < 16; ++value) {
      for (int bin = value; bin < 16; ++bin) counts[value][bin] = 1;
    }
  }
  MAXMORPH_INLINE const CumulativeHistogram<Count>& operator[](unsigned value) const {
    return *reinterpret_cast<const CumulativeHistogram<Count>*>(counts[value]);
  }

  alignas(32) Count counts[16][16]{};
};

// Each column has the histograms of its pixels in the window's rows. The window's coarse histogram
// follows every move, and a fine one is updated only when the rank falls into it.
template <class Count>
void filter_by_histogram(const HistogramArgs& shared_args) {
  using Histogram = CumulativeHistogram<Count>;
  static constexpr UnitHistograms<Count> kUnitHistograms;
  const HistogramArgs args = shared_args;
  const RankTile& tile = args.tile;
  const Size step = tile.pixel_bytes, width = tile.row_bytes / step, window = args.window_width;
  // Column 0 stays empty. An odd stride spreads the bins over the cache sets.
  const Size column_count = width + window, bin_stride = column_count | 1;
  Histogram* const coarse = reinterpret_cast<Histogram*>(args.histograms);
  Histogram* const fine = coarse + bin_stride;
  __builtin_memset(args.histograms, 0, bin_stride * HistogramArgs::kColumnCounts * sizeof(Count));

  const auto update_columns = [&](Size y, bool removes_row) MAXMORPH_INLINE {
    const Size distance = args.window_height * tile.source_pitch;
    for (Size plane = 0; plane < args.plane_count; ++plane) {
      const char* pixel = tile.source + args.plane_offsets[plane] + y * tile.source_pitch;
      for (Size x = 1; x < column_count; ++x, pixel += step) {
        const unsigned added = std::uint8_t(*pixel) ^ args.sign_mask;
        Histogram change = kUnitHistograms[added >> 4];
        if (removes_row) {
          const unsigned removed = std::uint8_t(pixel[-distance]) ^ args.sign_mask;
          change -= kUnitHistograms[removed >> 4];
          fine[(removed >> 4) * bin_stride + x] -= kUnitHistograms[removed & 15];
        }
        coarse[x] += change;
        fine[(added >> 4) * bin_stride + x] += kUnitHistograms[added & 15];
      }
    }
  };
  for (Size y = 0; y < args.window_height; ++y) update_columns(y, false);
  for (Size y = 0; y < tile.row_count; ++y) {
    if (y > 0) update_columns(y + args.window_height - 1, true);
    Histogram window_coarse{}, window_fine[16];
    Size fine_positions[16];
    for (Size& position : fine_positions) position = -window - 1;
    for (Size x = 1; x < window; ++x) window_coarse += coarse[x];
    // The counts below each coarse bin are those of the bin before.
    struct {
      Histogram zeros, counts;
    } below{};
    char* result = tile.result + y * tile.result_pitch;
    for (Size x = 0; x < width; ++x) {
      window_coarse += coarse[x + window] - coarse[x];
      const unsigned bin = window_coarse.find_bin(args.rank);
      below.counts = window_coarse;
      Count count_below;
      __builtin_memcpy(&count_below, reinterpret_cast<char*>(&below) + (15 + bin) * sizeof(Count),
                       sizeof(Count));

      const Histogram* columns = fine + bin * bin_stride;
      const Size previous = fine_positions[bin];
      Histogram counts{};
      if (__builtin_expect(previous == x - 1, 1)) {
        counts = window_fine[bin];
        counts += columns[x + window] - columns[x];
      } else if (2 * (x - previous) < window) {
        counts = window_fine[bin];
        for (Size i = previous + 1; i <= x; ++i) counts += columns[i + window] - columns[i];
      } else {
        for (Size i = 1; i <= window; ++i) counts += columns[x + i];
      }
      window_fine[bin] = counts;
      fine_positions[bin] = x;
      result[x * step] = (16 * bin + counts.find_bin(args.rank - count_below)) ^ args.sign_mask;
    }
  }
}

MAXMORPH_INLINE inline std::uint32_t count_bits(std::uint64_t bits) {
#if defined(__x86_64__) && !defined(__POPCNT__)
  // The built-in would be a library call.
  bits -= bits >> 1 & 0x5555'5555'5555'5555;
  bits = (bits & 0x3333'3333'3333'3333) + (bits >> 2 & 0x3333'3333'3333'3333);
  return ((bits + (bits >> 4)) & 0x0f0f'0f0f'0f0f'0f0f) * 0x0101'0101'0101'0101 >> 56;
#else
  return __builtin_popcountll(bits);
#endif
}

// The position of the set bit that has `index` set bits below it.
MAXMORPH_INLINE inline std::uint32_t find_set_bit(std::uint64_t bits, std::uint32_t index) {
  std::uint32_t position = 0;
  MAXMORPH_UNROLL
  for (int width = 32; width > 0; width /= 2) {
    const std::uint32_t count = count_bits(bits >> position & ((std::uint64_t{1} << width) - 1));
    const std::uint32_t is_higher = -std::uint32_t{index >= count};
    index -= count & is_higher;
    position += width & is_higher;
  }
  return position;
}

MAXMORPH_INLINE inline std::uint64_t load_members(const std::uint8_t* block) {
  std::uint64_t bits = 0;
  MAXMORPH_UNROLL
  for (unsigned i = 0; i < OrdinalWindow::kBlockSize; i += kVectorBytes) {
    bits |= get_byte_mask(load_vector<std::uint8_t>(reinterpret_cast<const char*>(block + i))) << i;
  }
  return bits;
}

}  // namespace

MorphologyKernels::MedianKernel get_square_median(DType dtype, Size side) {
  if (side != 3 && side != 5) return nullptr;
  const auto get_kernel = [side]<class T>(T) {
    return side == 3 ? filter_square_median<T, 3> : filter_square_median<T, 5>;
  };
  if (dtype == DType::Bool || dtype == DType::U8) return get_kernel(std::uint8_t{});
  if (dtype == DType::U16) return get_kernel(std::uint16_t{});
  if (dtype == DType::I16) return get_kernel(std::int16_t{});
  if (dtype == DType::F32) return get_kernel(float{});
  return dtype == DType::F64 && side == 3 ? filter_square_median<double, 3> : nullptr;
}

void run_selection_program(DType dtype, const SelectionProgram& program,
                           const RankTile& shared_tile, char* slots) {
  using Word = std::uint64_t;
  const RankTile tile = shared_tile;
  const auto [run, sign_mask] = get_exchange_kernel(dtype);
  const Size* const input_offsets = program.input_offsets;
  const Size last = max<Size>(tile.row_bytes - kSlotBytes, 0);
  for (Size next = 0; next < tile.row_bytes; next += kSlotBytes) {
    const Size x = min(next, last);
    const SelectionProgram::Load* loads = program.loads;
    const SelectionProgram::Exchange* exchanges = program.exchanges;
    for (Size y = 0; y < tile.row_count; ++y) {
      const SelectionProgram::Step step = program.steps[y];
      for (const auto* end = loads + step.load_count; loads < end; ++loads) {
        const char* source = tile.source + x + input_offsets[loads->input];
        char* slot = slots + loads->slot * kSlotBytes;
        MAXMORPH_UNROLL
        for (Size i = 0; i < kSlotBytes; i += kVectorBytes) {
          store_vector<Word>(slot + i, load_vector<Word>(source + i) ^ sign_mask);
        }
      }
      run(exchanges, step.exchange_count, slots);
      exchanges += step.exchange_count;
      MAXMORPH_UNROLL
      for (Size i = 0; i < kSlotBytes; i += kVectorBytes) {
        if (i >= tile.row_bytes) break;
        const auto selected = load_vector<Word>(slots + step.result_slot * kSlotBytes + i);
        store_prefix<Word>(tile.result + y * tile.result_pitch + x + i, selected ^ sign_mask,
                           tile.row_bytes - i);
      }
    }
  }
}

void select_by_histogram(const HistogramArgs& args) {
  args.count_bytes == 2 ? filter_by_histogram<std::uint16_t>(args)
                        : filter_by_histogram<std::uint32_t>(args);
}

void move_ordinal_window(OrdinalWindow& window, const OrdinalMoves& shared_moves) {
  constexpr std::uint32_t kBlockSize = OrdinalWindow::kBlockSize;
  const OrdinalMoves moves = shared_moves;
  auto [members, rank, pivot, count_below] = window;
  const std::uint32_t* position = moves.position;
  for (Size move = 0; move < moves.move_count; ++move, position += moves.step) {
    _Pragma("GCC unroll 2") for (Size i = 0; i < moves.edge_count; ++i) {
      const std::uint32_t entering = position[moves.edges[i].entering];
      const std::uint32_t leaving = position[moves.edges[i].leaving];
      members[entering] = 0xff;
      members[leaving] = 0;
      count_below += entering < pivot;
      count_below -= leaving < pivot;
    }
    std::uint64_t bits;
    if (count_below > rank) {
      do {
        pivot -= kBlockSize;
        bits = load_members(members + pivot);
        count_below -= count_bits(bits);
      } while (count_below > rank);
    } else {
      while (count_below + count_bits(bits = load_members(members + pivot)) <= rank) {
        count_below += count_bits(bits);
        pivot += kBlockSize;
      }
    }
    moves.selected[move] = pivot + find_set_bit(bits, rank - count_below);
  }
  window.pivot = pivot;
  window.count_below = count_below;
}

}  // namespace maxmorph::MAXMORPH_ISA
