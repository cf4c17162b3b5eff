#include "cpu/features/params.h"
#include "cpu/simd/entry_points.h"
#include "cpu/simd/simd.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

constexpr int kVectors = kLanes < 8 ? 8 : kRowSlack / kLanes;
static_assert(kRowSlack % (kVectors * kLanes) == 0 && kVectors % 4 == 0);
using Block = Floats[kVectors];

MAXMORPH_INLINE inline void accumulate_taps(const Stencil::WeightedSum& sum, Size x,
                                            Block& totals) {
  unroll<kVectors>([&](auto i) MAXMORPH_INLINE { totals[i] = splat(sum.constant); });
  for (const Stencil::Tap* tap = sum.taps; tap < sum.taps + sum.tap_count; ++tap) {
    const auto add_tap = [&](auto* pixels) MAXMORPH_INLINE {
      pixels += x;
      asm("" : "+r"(pixels));  // otherwise GCC keeps and spills an index per vector
      unroll<kVectors>(
          [&](auto i) MAXMORPH_INLINE { totals[i] += tap->weight * load(pixels + i * kLanes); });
    };
    if (tap->is_quantized) {
      add_tap(reinterpret_cast<const std::uint8_t*>(tap->pixels));
    } else {
      add_tap(reinterpret_cast<const float*>(tap->pixels));
    }
  }
}

template <class Transform>
MAXMORPH_INLINE inline void transform_block(Block& values, Transform transform) {
  unroll<kVectors>([&](auto i) MAXMORPH_INLINE { values[i] = transform(values[i], i); });
}

MAXMORPH_INLINE inline void combine_operands(const Stencil& stencil, Size x, Block& values) {
  Block second_operand;
  accumulate_taps(stencil.b, x, second_operand);
  const auto apply_binary = [&](auto operation) MAXMORPH_INLINE {
    transform_block(
        values, [&](Floats a, int i) MAXMORPH_INLINE { return operation(a, second_operand[i]); });
  };
  switch (stencil.operation) {
    case Stencil::Operation::Ratio:
      return apply_binary([](Floats a, Floats b) MAXMORPH_INLINE { return a / b; });
    case Stencil::Operation::Hypot:
      return apply_binary([](Floats a, Floats b)
                              MAXMORPH_INLINE { return compute_sqrt(a * a + b * b); });
    case Stencil::Operation::Maximum:
      return apply_binary([](Floats a, Floats b) MAXMORPH_INLINE { return max(a, b); });
    default:
      return apply_binary([](Floats a, Floats b) MAXMORPH_INLINE {
        return compute_sqrt(a) - compute_sqrt(max(b, Floats{}));
      });
  }
}

MAXMORPH_INLINE inline void quantize_block(const Stencil::Quantizer& quantizer, Block& values) {
  transform_block(values,
                  [&](Floats value, int) MAXMORPH_INLINE { return value * quantizer.scale; });
  if (quantizer.is_sqrt) {
    transform_block(values, [](Floats value, int) MAXMORPH_INLINE {
      const Ints bits = reinterpret_cast<Ints>(value), magnitude = bits & 0x7fffffff;
      const Floats root = compute_sqrt(reinterpret_cast<Floats>(magnitude));
      return reinterpret_cast<Floats>(reinterpret_cast<Ints>(root) | (bits ^ magnitude));
    });
  }
  transform_block(values,
                  [&](Floats value, int) MAXMORPH_INLINE { return value + quantizer.offset; });
}

void compute_stencil_row(const Stencil& job, char* output) {
  const Stencil stencil = job;
  for (Size x = 0; x < stencil.width; x += kVectors * kLanes) {
    Block values;
    accumulate_taps(stencil.a, x, values);
    if (stencil.operation != Stencil::Operation::Sum) combine_operands(stencil, x, values);
    if (stencil.quantizer) {
      quantize_block(*stencil.quantizer, values);
      unroll<kVectors / 4>([&](auto i) MAXMORPH_INLINE {
        store_bytes(output + x + i * kVectorBytes, values[4 * i], values[4 * i + 1],
                    values[4 * i + 2], values[4 * i + 3]);
      });
    } else {
      unroll<kVectors>([&](auto i) MAXMORPH_INLINE {
        store(output + (x + i * kLanes) * sizeof(float), values[i]);
      });
    }
  }
}

}  // namespace

extern constinit const FeatureKernels feature_kernels{.compute_stencil_row = compute_stencil_row};

}  // namespace maxmorph::MAXMORPH_ISA
