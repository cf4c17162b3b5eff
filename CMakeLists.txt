cmake_minimum_required(VERSION 3.26...4.0)
project(maxmorph LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could inline one instruction set's code into another's.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

include(cmake/bindings.cmake)

# Parsing system headers takes a quarter of a build. A compiler cache would miss with this on.
function(precompile_headers target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE <algorithm> <limits> <span> <vector> ${ARGN})
  endif()
endfunction()

file(GLOB_RECURSE drivers CONFIGURE_DEPENDS csrc/core/*.cpp csrc/cpu/*.cpp)
file(GLOB_RECURSE vector_kernels CONFIGURE_DEPENDS csrc/cpu/simd/*.cpp)
list(REMOVE_ITEM drivers ${vector_kernels})
pybind11_add_module(_cpu NO_EXTRAS ${drivers})
target_link_libraries(_cpu PRIVATE Threads::Threads)
precompile_headers(_cpu <cmath> <functional> <memory> <optional> <stdexcept>)
add_bindings(_cpu ${cpu_bindings})

# These kernels are unrolled by hand, so -O3 would only take longer to generate the same loops.
file(GLOB unrolled_kernels csrc/cpu/simd/maxout_direct.cpp csrc/cpu/simd/maxout_spectral*.cpp
  csrc/cpu/simd/maxout_tile_batch.cpp)
set_source_files_properties(${unrolled_kernels} PROPERTIES COMPILE_OPTIONS -O2)
# Removes the additions of inputs that are known to be zero.
set_property(SOURCE csrc/cpu/simd/maxout_spectral_backward.cpp APPEND PROPERTY COMPILE_OPTIONS
  -fno-signed-zeros)

# Compiles csrc/cpu/simd into the namespace maxmorph::${name}, with the given flags.
function(add_instruction_set name)
  add_library(${name} OBJECT ${vector_kernels})
  target_compile_definitions(${name} PRIVATE MAXMORPH_ISA=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno -fno-trapping-math ${ARGN})
  if(NOT name STREQUAL "baseline")
    precompile_headers(${name} <immintrin.h>)
  endif()
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mtune=haswell)
  # AVX-512 uses the region kernels of AVX2.
  list(FILTER vector_kernels EXCLUDE REGEX "/simd/regions/")
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()

install(TARGETS _cpu DESTINATION maxmorph)

set(MAXMORPH_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO for where nvcc is found")
if(MAXMORPH_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  # An old or mismatched toolkit must not cost the user the CPU package.
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
  endif()
  if(NOT nvcc_version MATCHES "release (1[2-9]|[2-9][0-9])")
    message(STATUS "No working nvcc 12 or later: building for the CPU alone")
    return()
  endif()
elseif(NOT MAXMORPH_CUDA)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(use_default_architectures ON)
endif()
enable_language(CUDA)
if(use_default_architectures)
  # 90a has Hopper's warpgroup product, whose PTX no later GPU accepts; those get the PTX of 90.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 87-real 90a-real 90-virtual)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
file(GLOB_RECURSE gpu_kernels CONFIGURE_DEPENDS csrc/cuda/*.cu)
pybind11_add_module(_cuda NO_EXTRAS ${gpu_kernels})
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static)
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
add_bindings(_cuda ${cuda_bindings})
install(TARGETS _cuda DESTINATION maxmorph)
