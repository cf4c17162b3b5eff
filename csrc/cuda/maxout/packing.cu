#include "cuda/maxout/packed_layout.h"
#include "cuda/runtime/launch.h"

namespace maxmorph {
namespace {

// A group takes more output channels while its weights stay under this size.
constexpr Size kTargetGroupBytes = 40 << 10;

struct Params {
  Layer layer;
  PackedLayout layout;
  std::uint32_t* packed;
};

// One block for each strip, and one warp for each unit. Padding repeats the last unit and channel.
__global__ void __launch_bounds__(kUnitsPerStrip* kWarpSize)
    pack_kernel(const __grid_constant__ Params params) {
  const Weights& weights = params.layer.weights;
  const PackedLayout& layout = params.layout;
  const int lane = threadIdx.x % kWarpSize, column = threadIdx.x / kWarpSize;
  const int group = blockIdx.x / layout.get_strips_per_group();
  const int strip = blockIdx.x % layout.get_strips_per_group();
  const int channel = min(group * layout.channels_per_group + strip / layout.strips_per_channel,
                          weights.output_channels - 1);
  const int unit =
      channel * weights.unit_count +
      min(strip % layout.strips_per_channel * kUnitsPerStrip + column, weights.unit_count - 1);
  const int tap_count = weights.get_taps_per_unit();
  const float* taps = weights.taps + Size{unit} * tap_count;
  const float sign = params.layer.is_concave ? -1.0f : 1.0f;

  float magnitude = 0;
  double sum = 0;
  for (int tap = lane; tap < tap_count; tap += kWarpSize) {
    magnitude = fmaxf(magnitude, fabsf(taps[tap])), sum += taps[tap];
  }
  for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
    magnitude = fmaxf(magnitude, __shfl_xor_sync(~0u, magnitude, mask));
    sum += __shfl_xor_sync(~0u, sum, mask);
  }
  const int exponent = get_scale_exponent(magnitude);
  if (lane == 0) {
    auto* infos = reinterpret_cast<UnitInfo*>(params.packed + layout.get_unit_info_offset());
    infos[blockIdx.x * kUnitsPerStrip + column] = {
        ldexpf(1.0f, exponent), sign * params.layer.bias[unit], sign * static_cast<float>(sum)};
  }

  const float scale = ldexpf(sign, -exponent);
  const int area = weights.height * weights.width, pass = strip / layout.strips_per_pass;
  std::uint32_t* words = params.packed + group * 2 * layout.get_part_words();
  for (int index = lane; index < layout.step_count * kPairsPerStep; index += kWarpSize) {
    float first = 0, second = 0;
    if (index < count_pairs(weights)) {
      const TapPair pair = get_tap_pair(weights, index);
      const float* tap = taps + 2 * pair.plane * area + pair.y * weights.width + pair.x;
      first = *tap;
      if (2 * pair.plane + 1 < weights.input_channels) {
        second = tap[area];
      } else if (pair.x + 1 < weights.width) {
        second = tap[1];
      }
    }
    const int step = pass * layout.step_count + index / kPairsPerStep;
    const int word =
        (step * layout.strips_per_pass + strip % layout.strips_per_pass) * kWordsPerStrip +
        index / 4 % 2 * kWarpSize + 4 * column + index % 4;
    const SplitPair split = split_pair(first * scale, second * scale);
    words[word] = split.high, words[word + layout.get_part_words()] = split.low;
  }
}

}  // namespace

PackedLayout PackedLayout::make(const Weights& weights) {
  PackedLayout layout{};
  layout.step_count = divide_up(count_pairs(weights), kPairsPerStep);
  layout.strips_per_channel = divide_up(weights.unit_count, kUnitsPerStrip);
  const Size channel_bytes =
      Size{layout.strips_per_channel} * layout.step_count * kWordsPerStrip * 8;
  // A pass needs several strips to amortise its loads of pixels, whatever their size.
  const Size max_channels = std::clamp<Size>(kTargetGroupBytes / channel_bytes,
                                             divide_up(4, layout.strips_per_channel), 8);
  const Split groups = Split::make_even(weights.output_channels, max_channels);
  layout.channels_per_group = groups.step, layout.group_count = groups.count();

  const int strip_count = layout.channels_per_group * layout.strips_per_channel;
  // Loading a pass's pixels costs about as much as multiplying them by two strips.
  const auto get_cost = [&](int strips) { return divide_up(strip_count, strips) * (strips + 2); };
  layout.strips_per_pass = std::ranges::min({2, 4, 6, 7}, {}, get_cost);
  layout.pass_count = divide_up(strip_count, layout.strips_per_pass);
  return layout;
}

bool can_pack_weights(const Weights& weights) {
  return weights.taps && weights.get_taps_per_unit() <= kMaxTaps &&
         std::max(weights.height, weights.width) <= kMaxWindowSize;
}

const void* pack_weights(const Layer& layer, const LaunchContext& context) {
  if (!can_pack_weights(layer.weights)) return nullptr;
  const PackedLayout layout = PackedLayout::make(layer.weights);
  auto* packed = allocate_array<std::uint32_t>(layout.get_byte_count() / 4, context);
  launch_kernel(pack_kernel,
                {layout.group_count * layout.get_strips_per_group(), kUnitsPerStrip * kWarpSize},
                {layer, layout, packed}, context);
  return packed;
}

}  // namespace maxmorph
