// The plain data that the feature map drivers pass to each instruction set's kernel.
#pragma once

#include "core/view.h"

namespace maxmorph {

// Each pixel of a row is a weighted sum of source pixels, or a combination of two such sums.
struct Stencil {
  struct Tap {
    const char* pixels;  // the source pixel of the first output
    float weight;
    bool is_quantized;  // uint8, else float
  };
  struct WeightedSum {
    const Tap* taps;
    Size tap_count;
    float constant;
  };
  // a; a / b; sqrt(a * a + b * b); max(a, b); sqrt(a) - sqrt(b).
  enum class Operation { Sum, Ratio, Hypot, Maximum, SqrtDifference };
  // Maps x to the uint8 offset + scale * x; `is_sqrt` takes the signed root of the product.
  struct Quantizer {
    float scale, offset;
    bool is_sqrt;
  };

  WeightedSum a, b;
  Operation operation;
  const Quantizer* quantizer;  // null for float output
  Size width;
};

struct FeatureKernels {
  // May read and write up to the next multiple of kRowSlack pixels.
  void (*compute_stencil_row)(const Stencil& stencil, char* output);
};

}  // namespace maxmorph
