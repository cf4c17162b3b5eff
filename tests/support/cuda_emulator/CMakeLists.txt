# The module _cuda, compiled from the same sources by the host's compiler, to run on the CPU.
cmake_minimum_required(VERSION 3.26...4.0)
project(cuda_emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
# This directory comes first, so its cuda/runtime/ptx.h replaces the real one.
include_directories(. ${root}/csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(${root}/cmake/bindings.cmake)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${root}/csrc/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
# A misaligned access is a fault on a GPU. The fortified longjmp refuses to change stacks.
set_source_files_properties(${kernels} fibers.cpp PROPERTIES COMPILE_OPTIONS
  "-O2;-fno-strict-aliasing;-U_FORTIFY_SOURCE;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
pybind11_add_module(_cuda NO_EXTRAS ${kernels} fibers.cpp)
add_bindings(_cuda ${cuda_bindings})
