// The two loops of dilation and erosion, for each type of key.
#include "cpu/simd/morphology.h"

#include "core/morphology.h"
#include "cpu/simd/entry_points.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

enum class GatherForm { Plain, WithAddends, WithShifts };

template <class T, bool Erode>
struct Extremum {
  using V = Vector<T>;
  using Mask = decltype(V{} != V{});
  static constexpr bool kIsFloat = std::is_floating_point_v<T>;
  // A 64-bit comparison takes a second instruction to blend, which dominates shifts and unrolling.
  static constexpr bool kIsComputeBound = !kIsFloat && sizeof(T) == 8 && kVectorBytes < 64;
  static constexpr std::uint64_t kShifts = kIsComputeBound ? 0 : kSupportedShifts;

  template <bool PropagateNan = kIsFloat>
  MAXMORPH_INLINE static V select(V next, V current) {
    if constexpr (PropagateNan) return select_extremum_or_nan<Erode>(next, current);
    return select_extremum<Erode>(next, current);
  }

  MAXMORPH_INLINE static V flip(V values, KeyMask mask) {
    if constexpr (kIsFloat) return values;
    return reinterpret_cast<V>(reinterpret_cast<Vector<KeyMask>>(values) ^ mask);
  }

  template <class Access = FullVectorAccess>
  MAXMORPH_INLINE static V load_keys(const char* source, KeyMask mask, Access access = {}) {
    return flip(access.template load<T>(source), mask);
  }

  MAXMORPH_INLINE static V add_height(V pixels, const SaturatingAddend<T>& height) {
    if constexpr (kIsFloat) {
      return pixels + height.addend;
    } else {
      using Wrapping = std::make_unsigned_t<T>;
      const V clamped = select_extremum<true>(select_extremum<false>(pixels, height.lowest - V{}),
                                              height.highest - V{});
      return reinterpret_cast<V>(reinterpret_cast<Vector<Wrapping>>(clamped) +
                                 static_cast<Wrapping>(height.addend));
    }
  }

  MAXMORPH_INLINE static void record_nans(Mask& nans, V pixels) {
    if constexpr (kIsFloat) nans |= pixels != pixels;
  }

  // Writes `Rows` rows at a time from row `y` on, which share all but Rows - 1 of their windows'
  // rows. Returns the first row that remains.
  template <int Rows>
  MAXMORPH_INLINE static Size slide_shared(const SlideArgs args, Size y, Mask& nans) {
    for (; y + Rows <= args.row_count; y += Rows) {
      const char* const* source = args.source_rows + y;
      char* result = args.result + y * args.result_pitch;
      const char *above[Rows], *below[Rows];
      MAXMORPH_UNROLL
      for (int i = 0; i < Rows; ++i) above[i] = source[i], below[i] = source[args.window - 1 + i];
      for (Size next = 0; next < args.row_bytes; next += kVectorBytes) {
        const Size x = min(next, args.row_bytes - kVectorBytes);
        if (args.prefetch_distance) {
          MAXMORPH_UNROLL
          for (int i = 0; i < Rows; ++i) __builtin_prefetch(below[i] + x + args.prefetch_distance);
        }
        V extrema[Rows], upper = load_keys(above[Rows - 1] + x, args.source_mask), lower{};
        for (Size i = Rows; i < args.window; ++i)
          upper = select(load_keys(source[i] + x, args.source_mask), upper);
        extrema[Rows - 1] = upper;
        MAXMORPH_UNROLL
        for (int i = Rows - 2; i >= 0; --i) {
          extrema[i] = upper = select(load_keys(above[i] + x, args.source_mask), upper);
        }
        MAXMORPH_UNROLL
        for (int i = 1; i < Rows; ++i) {
          const V pixels = load_keys(below[i] + x, args.source_mask);
          lower = i == 1 ? pixels : select(pixels, lower);
          extrema[i] = select(lower, extrema[i]);
        }
        // These two windows cover the others.
        record_nans(nans, extrema[0]);
        if constexpr (Rows > 1) record_nans(nans, extrema[Rows - 1]);
        MAXMORPH_UNROLL
        for (int i = 0; i < Rows; ++i)
          store_vector<T>(result + i * args.result_pitch + x, flip(extrema[i], args.result_mask));
      }
    }
    return y;
  }

  // Van Herk's method: each window is the end of one block of rows and the start of the next. The
  // last vector of a row may overlap the one before.
  template <class Access>
  MAXMORPH_INLINE static void slide_van_herk(const SlideArgs args, Access access, Mask& nans) {
    const Size last = max<Size>(args.row_bytes - kVectorBytes, 0);
    for (Size y = 0; y < args.row_count; y += args.window) {
      const Size row_count = min(args.window, args.row_count - y);
      const char* const* source = args.source_rows + y;
      char* result = args.result + y * args.result_pitch;
      const char* suffix = source[args.window - 1];
      KeyMask suffix_mask = args.source_mask;
      for (Size i = args.window; i-- > 0; suffix_mask = args.result_mask) {
        const char* row = source[i];
        char* target = result + min(i, row_count - 1) * args.result_pitch;
        for (Size next = 0; next < args.row_bytes; next += kVectorBytes) {
          const Size x = min(next, last);
          const V extremum = select(load_keys(row + x, args.source_mask, access),
                                    load_keys(suffix + x, suffix_mask, access));
          record_nans(nans, extremum);
          access.template store<T>(target + x, flip(extremum, args.result_mask));
        }
        suffix = target;
      }
      const char* prefix = row_count > 1 ? source[args.window] : nullptr;
      for (Size i = 1; i < row_count; ++i, prefix = args.scratch_row) {
        const char* row = source[args.window - 1 + i];
        const KeyMask prefix_mask = i == 1 ? args.source_mask : 0;
        char* target = result + i * args.result_pitch;
        for (Size next = 0; next < args.row_bytes; next += kVectorBytes) {
          const Size x = min(next, last);
          const V upper = select(load_keys(row + x, args.source_mask, access),
                                 load_keys(prefix + x, prefix_mask, access));
          const V extremum = select(load_keys(target + x, args.result_mask, access), upper);
          record_nans(nans, upper);
          access.template store<T>(args.scratch_row + x, upper);
          access.template store<T>(target + x, flip(extremum, args.result_mask));
        }
      }
    }
  }

  MAXMORPH_INLINE static void copy_rows(const SlideArgs args, Mask& nans) {
    const KeyMask mask = args.source_mask ^ args.result_mask;
    for (Size y = 0; y < args.row_count; ++y) {
      const char* source = args.source_rows[y];
      char* result = args.result + y * args.result_pitch;
      const auto copy_vector = [&](Size x, auto access) MAXMORPH_INLINE {
        const V keys = load_keys(source + x, mask, access);
        record_nans(nans, keys);
        access.template store<T>(result + x, keys);
      };
      if (args.row_bytes < kVectorBytes) {
        copy_vector(0, PartialVectorAccess{static_cast<int>(args.row_bytes)});
        continue;
      }
      Size x = 0;
      for (; x + 4 * kVectorBytes <= args.row_bytes; x += 4 * kVectorBytes) {
        MAXMORPH_UNROLL
        for (int i = 0; i < 4 * kVectorBytes; i += kVectorBytes) {
          if (args.prefetch_distance && i % kCacheLineBytes == 0) {
            __builtin_prefetch(source + x + i + args.prefetch_distance);
          }
          copy_vector(x + i, FullVectorAccess{});
        }
      }
      for (; x < args.row_bytes; x += kVectorBytes) {
        copy_vector(min(x, args.row_bytes - kVectorBytes), FullVectorAccess{});
      }
    }
  }

  static bool slide(const SlideArgs& args) {
    Mask nans{};
    if (args.window == 1) {
      copy_rows(args, nans);
    } else if (args.row_bytes < kVectorBytes) {
      slide_van_herk(args, PartialVectorAccess{static_cast<int>(args.row_bytes)}, nans);
    } else if (args.uses_van_herk) {
      slide_van_herk(args, FullVectorAccess{}, nans);
    } else {
      Size y = args.window >= 8 ? slide_shared<8>(args, 0, nans) : 0;
      if (args.window >= 4) y = slide_shared<4>(args, y, nans);
      slide_shared<1>(args, slide_shared<2>(args, y, nans), nans);
    }
    return kIsFloat && get_lane_mask(reinterpret_cast<Ints>(nans));
  }

  // Computes `Count` vectors, which are `source_step` and `result_step` bytes apart, and stores
  // the first `bytes` of each, or of both if they are two.
  template <GatherForm Form, bool PropagateNan, int Count>
  MAXMORPH_INLINE static void gather_block(const GatherArgs& args, const char* source,
                                           Size source_step, char* result, Size result_step,
                                           Size bytes) {
    constexpr int kLoadCount = Count + (Form == GatherForm::WithShifts);
    const auto* heights = static_cast<const SaturatingAddend<T>*>(args.addends);
    V extrema[kLoadCount];
    MAXMORPH_UNROLL
    for (int i = 0; i < kLoadCount; ++i) {
      extrema[i] = load_vector<T>(source + args.offsets[0] + i * source_step);
      if constexpr (Form == GatherForm::WithAddends)
        extrema[i] = add_height(extrema[i], heights[0]);
    }
    for (Size tap = 1, shift = 0;; ++shift) {
      const bool has_shift = Form == GatherForm::WithShifts && shift < args.shift_count;
      for (const Size end = has_shift ? args.shifts[shift].tap_count : args.tap_count; tap < end;
           ++tap) {
        const char* first = source + args.offsets[tap];
        MAXMORPH_UNROLL
        for (int i = 0; i < kLoadCount; ++i) {
          V pixels = load_vector<T>(first + i * source_step);
          if constexpr (Form == GatherForm::WithAddends) pixels = add_height(pixels, heights[tap]);
          extrema[i] = select<PropagateNan>(extrema[i], pixels);
        }
      }
      if (!has_shift) break;
      if constexpr (Form == GatherForm::WithShifts) {
        dispatch_shift<T>(args.shifts[shift].bytes, [&](auto shift_bytes) MAXMORPH_INLINE {
          MAXMORPH_UNROLL
          for (int i = 0; i < kLoadCount; ++i) {
            // The lanes that come from beyond the last vector reach no result.
            const V shifted =
                shift_concatenated(extrema[i], extrema[min(i + 1, Count)], shift_bytes);
            extrema[i] = select<PropagateNan>(extrema[i], shifted);
          }
        });
      }
    }
    if (args.prefetch_distance) {
      MAXMORPH_UNROLL
      for (int i = 0; i < Count; ++i) {
        __builtin_prefetch(result + i * result_step + args.prefetch_distance, 1);
      }
    }
    MAXMORPH_UNROLL
    for (int i = 0; i < Count; ++i) {
      const Size remaining = Count == 2 ? bytes - i * kVectorBytes : bytes;
      if (Count == 2 && remaining <= 0) break;
      store_prefix<T>(result + i * result_step, flip(extrema[i], args.result_mask), remaining);
    }
  }

  // For rows of fewer than four vectors. A block is one vector from each of four rows, or for
  // shifts, which need adjacent vectors, two from one row.
  template <GatherForm Form, bool PropagateNan>
  MAXMORPH_INLINE static void gather_short_rows(const GatherArgs& args) {
    constexpr bool kIsAlongRow = Form == GatherForm::WithShifts;
    constexpr Size kBytes = kIsAlongRow ? 2 * kVectorBytes : kVectorBytes;
    const Size row_count = !kIsAlongRow && args.row_count >= 4 ? 4 : 1, step = row_count > 1;
    const Size source_step = kIsAlongRow ? kVectorBytes : step * args.source_pitch;
    const Size result_step = kIsAlongRow ? kVectorBytes : step * args.result_pitch;
    const Size last = max<Size>(args.row_bytes - kBytes, 0);
    for (Size next_y = 0; next_y < args.row_count; next_y += row_count) {
      const Size y = min(next_y, args.row_count - row_count);
      for (Size next = 0; next < args.row_bytes; next += kBytes) {
        const Size x = min(next, last);
        gather_block<Form, PropagateNan, kIsAlongRow ? 2 : 4>(
            args, args.source + y * args.source_pitch + x, source_step,
            args.result + y * args.result_pitch + x, result_step, args.row_bytes);
      }
    }
  }

  template <GatherForm Form, bool PropagateNan>
  static void gather_rows(const GatherArgs& shared_args) {
    const GatherArgs args = shared_args;  // a copy, which no store can alias
    constexpr Size kBlockBytes = 4 * kVectorBytes;
    static_assert(kGatherBlockBytes % kBlockBytes == 0);
    if (args.row_bytes < kBlockBytes) return gather_short_rows<Form, PropagateNan>(args);
    for (Size y = 0; y < args.row_count; ++y) {
      const char* source = args.source + y * args.source_pitch;
      char* result = args.result + y * args.result_pitch;
      Size next = 0;
      if constexpr (!PropagateNan && !kIsComputeBound) {
        for (; next + 2 * kBlockBytes <= args.row_bytes; next += 2 * kBlockBytes) {
          gather_block<Form, PropagateNan, 8>(args, source + next, kVectorBytes, result + next,
                                              kVectorBytes, kVectorBytes);
        }
      }
      for (; next < args.row_bytes; next += kBlockBytes) {
        const Size x = min(next, args.row_bytes - kBlockBytes);
        gather_block<Form, PropagateNan, 4>(args, source + x, kVectorBytes, result + x,
                                            kVectorBytes, kVectorBytes);
      }
    }
  }

  template <GatherForm Form>
  static void gather_in_form(const GatherArgs& args) {
    args.may_contain_nan ? gather_rows<Form, kIsFloat>(args) : gather_rows<Form, false>(args);
  }

  static void gather(const GatherArgs& args) {
    if constexpr (kShifts != 0) {
      if (args.shift_count > 0) return gather_in_form<GatherForm::WithShifts>(args);
    }
    args.addends ? gather_in_form<GatherForm::WithAddends>(args)
                 : gather_in_form<GatherForm::Plain>(args);
  }
};

ExtremumKernels get_extremum_kernels(DType dtype, bool erode) {
  ExtremumKernels found{};
  const auto choose = [&]<class Kernel>(Kernel, KeyMask mask) {
    found = {Kernel::slide, Kernel::gather, Kernel::kShifts, mask};
  };
  dispatch_pixel_type(dtype, [&]<class T>(T) {
    if constexpr (std::is_floating_point_v<T>) {
      erode ? choose(Extremum<T, true>{}, 0) : choose(Extremum<T, false>{}, 0);
    } else {
      choose(Extremum<Key<T>, false>{}, erode ? ~kSignMask<T> : kSignMask<T>);
    }
  });
  return found;
}

}  // namespace

constinit const MorphologyKernels morphology_kernels{
    .vector_bytes = kVectorBytes,
    .get_extremum_kernels = get_extremum_kernels,
    .subtract_terms = subtract_terms,
    .get_square_median = get_square_median,
    .slot_bytes = kSlotBytes,
    .run_selection_program = run_selection_program,
    .select_by_histogram = select_by_histogram,
    .move_ordinal_window = move_ordinal_window,
};

}  // namespace maxmorph::MAXMORPH_ISA
