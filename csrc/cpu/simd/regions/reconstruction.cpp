// Raster sweeps of grey reconstruction, on flattened arrays whose padding blocks propagation.
#include "cpu/regions/kernels.h"
#include "cpu/simd/regions/vectors.h"

namespace maxmorph::regions::MAXMORPH_ISA {
namespace {

// A pixel maps its predecessor's value v to max(lower, min(upper, v)). Such functions are closed
// under composition, so a prefix scan gives each lane's function of the value before the vector.
template <bool IsBackward, int Step = 1, class V>
MAXMORPH_ALWAYS_INLINE void compose_clamps(V& lower, V& upper) {
  if constexpr (Step < kLaneCount<V>) {
    lower = max(lower, min(upper, get_scan_operand<Step, IsBackward>(lower)));
    upper = min(upper, get_scan_operand<Step, IsBackward>(upper));
    compose_clamps<IsBackward, 2 * Step>(lower, upper);
  }
}

template <class T, bool IsBackward>
Size sweep(const GeodesicDilation& arguments, Span pixels) {
  const GeodesicDilation dilation = arguments;
  T* const values = static_cast<T*>(dilation.values);
  const T* const mask = static_cast<const T*>(dilation.mask);
  constexpr Size kStep = IsBackward ? -kLanes<T> : kLanes<T>;
  const Size end = IsBackward ? pixels.begin + kStep : pixels.end;
  Vector<T> carry = broadcast(values[IsBackward ? pixels.end : pixels.begin - 1]);
  Size changed_count = 0;
  for (Size p = IsBackward ? pixels.end + kStep : pixels.begin; p != end; p += kStep) {
    const Vector<T> previous = load(values + p);
    Vector<T> result = previous, upper = load(mask + p);
    for (Size i = 0; i < dilation.offset_count; ++i) {
      result = max(result, load(values + p + dilation.offsets[i]));
    }
    result = min(result, upper);
    if (dilation.connects_columns) {
      compose_clamps<IsBackward>(result, upper);
      result = max(result, min(upper, carry));
      carry = broadcast_final_lane<IsBackward>(result);
    }
    store(values + p, result);
    changed_count += get_byte_mask(result > previous) != 0;
  }
  return changed_count;
}

template <class T>
Size find_sources(const GeodesicDilation& arguments, Span pixels, Size* sources) {
  const GeodesicDilation dilation = arguments;
  const T* const values = static_cast<const T*>(dilation.values);
  const T* const mask = static_cast<const T*>(dilation.mask);
  // The mask of the first byte of each lane.
  constexpr std::uint32_t kLaneBits = ~std::uint32_t{0} / ((1u << sizeof(T)) - 1);
  Size count = 0;
  for (Size p = pixels.begin; p < pixels.end; p += kLanes<T>) {
    const Vector<T> value = load(values + p);
    decltype(value < value) is_source{};
    for (Size i = 0; i < dilation.offset_count; ++i) {
      const Size target = p + dilation.offsets[i];
      is_source |= min(value, load(mask + target)) > load(values + target);
    }
    for (std::uint32_t bits = get_byte_mask(is_source) & kLaneBits; bits; bits &= bits - 1) {
      sources[count++] = p + __builtin_ctz(bits) / sizeof(T);
    }
  }
  return count;
}

template <class T>
constexpr ReconstructionKernels kKernels{{sweep<T, false>, sweep<T, true>}, find_sources<T>};

}  // namespace

const ReconstructionKernels& get_reconstruction_kernels(DType dtype) {
  if (dtype == DType::U8) return kKernels<std::uint8_t>;
  if (dtype == DType::U16) return kKernels<std::uint16_t>;
  return dtype == DType::F32 ? kKernels<float> : kKernels<double>;
}

}  // namespace maxmorph::regions::MAXMORPH_ISA
