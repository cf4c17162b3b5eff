# The files in csrc/bindings serve both devices, except those that the first two lists select.
set(directory ${CMAKE_CURRENT_LIST_DIR}/../csrc/bindings)
file(GLOB cpu_bindings CONFIGURE_DEPENDS
  ${directory}/cpu_*.cpp ${directory}/features.cpp ${directory}/forest.cpp)
file(GLOB cuda_bindings CONFIGURE_DEPENDS ${directory}/cuda_*.cpp)
file(GLOB bindings CONFIGURE_DEPENDS ${directory}/*.cpp)
list(REMOVE_ITEM bindings ${cpu_bindings} ${cuda_bindings})

# Links the shared bindings and the given sources into `module`. They form one translation unit,
# since pybind11 costs seconds for each, so names in anonymous namespaces must be unique.
function(add_bindings module)
  add_library(${module}_bindings OBJECT ${bindings} ${ARGN})
  set_target_properties(${module}_bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${module}_bindings PRIVATE -O1)
  target_link_libraries(${module}_bindings PUBLIC pybind11::module)
  target_link_libraries(${module} PRIVATE ${module}_bindings)
endfunction()
