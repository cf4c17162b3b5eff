// A local filter whose plan is kept between calls, since planning takes longer than a small image.
#include <pybind11/numpy.h>

#include <mutex>
#include <stdexcept>

#include "bindings/morphology.h"
#include "cpu/morphology/pipeline.h"
#include "cpu/runtime/dispatch.h"

namespace maxmorph {
namespace {

RankMethod to_rank_method(std::string_view name) {
  if (name == "fastest") return RankMethod::Fastest;
  if (name == "square median") return RankMethod::SquareMedian;
  if (name == "network") return RankMethod::Network;
  if (name == "transposed network") return RankMethod::TransposedNetwork;
  if (name == "histogram") return RankMethod::Histogram;
  if (name == "ordinals") return RankMethod::Ordinals;
  throw std::invalid_argument("unsupported rank method");
}

class MorphologyPlan {
 public:
  MorphologyPlan(const std::vector<std::vector<StageFields>>& chains, std::optional<Size> rank,
                 std::string_view method, py::object on_nan)
      : chains_(chains.size()), on_nan_(std::move(on_nan)) {
    for (std::size_t i = 0; i < chains.size(); ++i) {
      for (const StageFields& fields : chains[i]) chains_[i].push_back(to_stage(fields));
    }
    if (rank) rank_ = {*rank, to_rank_method(method)};
  }

  // Without `out`, allocates the result. Plans again if the arrays' layout or the instruction set
  // has changed, and calls on_nan(image, result) if the image contains a NaN.
  py::array run(const py::array& image, std::optional<py::array> out) {
    const py::dtype dtype = image.dtype();
    if (image.size() == 0) return out ? *out : py::array(dtype, to_volume(image).shape);
    std::unique_lock lock(mutex_);
    std::shared_ptr<const Plan> plan = plan_;
    lock.unlock();
    const Kernels& kernels = get_active_kernels();
    if (!plan || plan->kernels != &kernels || plan->allocates == out.has_value() ||
        !has_layout(image, plan->image) || (out && !has_layout(*out, plan->result))) {
      const Volume source = to_volume(image);
      const Volume result =
          out ? to_volume(*out)
              : Volume{nullptr, source.dtype, source.shape, get_result_strides(source)};
      plan = std::shared_ptr<const Plan>(
          new Plan{&kernels, !out, source, result, {kernels, source, result, chains_, rank_}});
      lock.lock();
      plan_ = plan;
      lock.unlock();
    }
    const py::array result =
        out ? *out : py::array(dtype, plan->result.shape, plan->result.strides);
    bool has_nan;
    {
      char *const source = get_data(image), *const target = get_data(result);
      const py::gil_scoped_release released;
      has_nan = plan->pipeline.run(source, target);
    }
    if (has_nan && !on_nan_.is_none()) on_nan_(image, result);
    return result;
  }

 private:
  struct Plan {
    const Kernels* kernels;
    bool allocates;
    Volume image, result;
    Pipeline pipeline;
  };

  static char* get_data(const py::array& array) {
    return static_cast<char*>(const_cast<void*>(array.data()));
  }

  static bool has_layout(const py::array& array, const Volume& volume) {
    const std::size_t ndim = array.ndim();
    return std::ranges::equal(std::span(array.shape(), ndim), volume.shape) &&
           std::ranges::equal(std::span(array.strides(), ndim), volume.strides) &&
           to_dtype(array.dtype().kind(), array.itemsize()) == volume.dtype;
  }

  std::vector<Chain> chains_;
  std::optional<RankSelection> rank_;
  py::object on_nan_;
  // The latest plan, which threads with other layouts replace. There may be no GIL to guard it.
  std::shared_ptr<const Plan> plan_;
  std::mutex mutex_;
};

}  // namespace

void bind_morphology_plan(py::module_& module) {
  py::class_<MorphologyPlan>(module, "MorphologyPlan")
      .def(py::init<const std::vector<std::vector<StageFields>>&, std::optional<Size>,
                    std::string_view, py::object>(),
           py::arg("chains"), py::arg("rank") = py::none(), py::arg("method") = "fastest",
           py::arg("on_nan") = py::none())
      .def("run", &MorphologyPlan::run);
}

}  // namespace maxmorph
