cmake_minimum_required(VERSION 3.25)
project(fsdp VERSION 0.1.0 DESCRIPTION "Fully sharded data-parallel training in C++" LANGUAGES C CXX)

option(FSDP_BUILD_TESTS "Build the test suites" OFF)
option(FSDP_BUILD_BENCHMARKS "Build the benchmarks of kernels and collectives" OFF)
option(FSDP_INSTALL "Make rules to install and package fsdp" ${PROJECT_IS_TOP_LEVEL})
option(FSDP_WERROR "Treat compiler warnings as errors" OFF)
set(FSDP_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

list(PREPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME core)
include(Dependencies)
include(Targets)
include(Cuda)
include(ApacheArrow)

# Each layer may use only those before it.
set(FSDP_LAYERS runtime io kernels collectives platform sharding bindings nn models hub data trainer package cli)
foreach(layer IN LISTS FSDP_LAYERS)
  add_subdirectory(${layer})
endforeach()

if(FSDP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(FSDP_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
