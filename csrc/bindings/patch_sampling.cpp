#include "core/patch_sampling.h"

#include "bindings/arguments.h"
#include "core/noise.h"

namespace maxmorph {
namespace {

void fill_uniform(std::uint64_t seed, py::handle step, py::handle flat, py::handle context) {
  const ArrayView values = to_view(flat);
  random_uniform({seed, to_pointer<std::int64_t>(step)}, reinterpret_cast<float*>(values.data),
                 values.shape.at(0), to_launch_context(context));
}

void fill_patches(std::uint64_t seed, py::handle step, py::handle planes, py::handle pool,
                  float scale, bool flip, Size halo, bool wraps, py::handle patches,
                  py::handle loss_mask, py::handle context) {
  const ArrayView table = to_view(planes), pixels = to_view(pool), out = to_view(patches);
  const PatchSource source{reinterpret_cast<const PatchSource::Plane*>(table.data),
                           table.shape.at(0),
                           pixels.data,
                           pixels.dtype,
                           pixels.strides.at(0),
                           scale};
  const PatchShape shape{out.shape.at(0), out.shape.at(1), out.shape.at(2), flip, halo, wraps};
  sample_patches({seed, to_pointer<std::int64_t>(step)}, source, shape,
                 reinterpret_cast<float*>(out.data), to_pointer<float>(loss_mask),
                 to_launch_context(context));
}

template <Distribution kDistribution>
void fill_noise(std::uint64_t seed, py::handle step, py::handle flat, py::handle context) {
  const ArrayView values = to_view(flat);
  sample_noise({{seed, to_pointer<std::int64_t>(step)},
                kDistribution,
                reinterpret_cast<float*>(values.data),
                values.shape.at(0)},
               to_launch_context(context));
}

}  // namespace

void bind_patches(py::module_& module) {
  module.def("random_uniform", fill_uniform);
  module.def("random_normal", fill_noise<Distribution::kNormal>);
  module.def("random_poisson", fill_noise<Distribution::kPoisson>);
  module.def("sample_patches", fill_patches);
}

}  // namespace maxmorph
