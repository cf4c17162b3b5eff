// Normal and Poisson variates for training, from the counter-based generator of patch sampling.
#pragma once

#include <cmath>

#include "core/patch_sampling.h"

namespace maxmorph {

// Templates, because a plain constexpr function (which nvcc compiles for both devices) may not
// call <cmath>.

// Returns a uniform variate in (0, 1).
template <class T>
constexpr T to_open_unit_interval(std::uint64_t bits) {
  return (static_cast<int>(bits & 0x7fffff) + T(0.5)) * T(0x1p-23);
}

// The Box-Muller transform.
template <class T>
constexpr T sample_normal(std::uint64_t bits) {
  const T radius = std::sqrt(-2 * std::log(to_open_unit_interval<T>(bits >> 32)));
  return radius * std::cos(T(6.283185307179586) * to_open_unit_interval<T>(bits));
}

// Inversion for small rates, and otherwise the transformed rejection of Hörmann, "The transformed
// rejection method for generating Poisson random variables". A rate that is not positive and finite
// is returned unchanged.
template <class T>
constexpr T sample_poisson(std::uint64_t bits, T rate) {
  if (!(rate > 0 && rate < T(1e30))) return rate;
  if (rate < 10) {
    T count = 0, probability = std::exp(-rate), remainder = to_open_unit_interval<T>(bits);
    while ((remainder -= probability) > 0 && count < 64) probability *= rate / ++count;
    return count;
  }
  const T b = T(0.931) + T(2.53) * std::sqrt(rate), a = T(-0.059) + T(0.02483) * b;
  for (;; bits = Random::compute_hash(bits, 0)) {
    const T u = to_open_unit_interval<T>(bits >> 32) - T(0.5), v = to_open_unit_interval<T>(bits);
    const T margin = T(0.5) - std::abs(u);
    const T count = std::floor((2 * a / margin + b) * u + rate + T(0.43));
    if (margin >= T(0.07) && v <= T(0.9277) - T(3.6224) / (b - 2)) return count;
    if (count < 0 || (margin < T(0.013) && v > margin)) continue;
    const T envelope = (T(1.1239) + T(1.1328) / (b - T(3.4))) / (a / (margin * margin) + b);
    // Stirling's series for log(count!), since std::lgamma writes a global variable.
    const T n = count + 1, series = (1 - 1 / (30 * n * n)) / (12 * n);
    const T log_mass = count * std::log(rate / n) + (n - rate) - series -
                       T(0.5) * std::log(T(6.283185307179586) * n);
    if (std::log(v * envelope) <= log_mass) return count;
  }
}

enum class Distribution { kNormal, kPoisson };

struct NoiseParams {
  Random random;
  Distribution distribution;
  float* values;  // for kPoisson, holds the rates on entry
  Size count;

  template <class Float = float, class Double = double>
  constexpr void sample(std::uint64_t key, Size index) const {
    const std::uint64_t bits = Random::compute_hash(key, index);
    values[index] = distribution == Distribution::kNormal
                        ? sample_normal<Float>(bits)
                        : static_cast<float>(sample_poisson<Double>(bits, values[index]));
  }
};

void sample_noise(const NoiseParams& params, const LaunchContext& context);

}  // namespace maxmorph
