// Independent multiply-adds in registers: the processor's peak. LANES comes from peak.py.
using Floats = float __attribute__((vector_size(4 * LANES)));

constexpr int kChains = 12;

// Returns how many it did.
extern "C" double multiply_add(long rounds, float factor, float* sink) {
  Floats sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = Floats{} + sink[i];
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
  }
  for (int i = 0; i < kChains; ++i) {
    for (int lane = 0; lane < LANES; ++lane) *sink += sums[i][lane];
  }
  return 1.0 * rounds * kChains * LANES;
}
