#pragma once

#include <string_view>
#include <tuple>

#include "bindings/arguments.h"
#include "core/morphology.h"

namespace maxmorph {

// The fields of maxmorph._morphology.stages.Stage, whose arrays come as bytes.
using StageFields =
    std::tuple<bool, std::string_view, std::string_view, std::string_view, std::string_view>;

Stage to_stage(const StageFields& fields);
Volume to_volume(py::handle array);

// For _cpu alone.
void bind_morphology_plan(py::module_& module);
void bind_regions(py::module_& module);

}  // namespace maxmorph
