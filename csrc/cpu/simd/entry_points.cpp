#include "cpu/simd/entry_points.h"

#include "cpu/simd/simd.h"

#define QUOTE(name) #name
#define NAME_OF(macro) QUOTE(macro)

namespace maxmorph::MAXMORPH_ISA {

extern constinit const Kernels kernels{
    .name = NAME_OF(MAXMORPH_ISA),
    .lanes = kLanes,
    .load_row = load_row,
    .store_row = store_row,
    .copy_row = copy_row,
    .maxout = &maxout_kernels,
    .morphology = &morphology_kernels,
    .features = &feature_kernels,
    .forest = &forest_kernels,
};

}  // namespace maxmorph::MAXMORPH_ISA
