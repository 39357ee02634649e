# Finds the CUDA toolkit, and sets FSDP_WITH_CUDA if the CUDA back end is to be built.
set(FSDP_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if its libraries are found), ON or OFF")
set_property(CACHE FSDP_CUDA PROPERTY STRINGS AUTO ON OFF)
set(FSDP_WITH_CUDA OFF)
if(NOT FSDP_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "FSDP_CUDA is ${FSDP_CUDA}. It must be AUTO, ON or OFF.")
elseif(FSDP_CUDA STREQUAL OFF)
  return()
endif()

# A macro, so that it returns from this file.
macro(fsdp_cuda_needs found what)
  if(NOT ${found})
    if(FSDP_CUDA STREQUAL ON)
      message(FATAL_ERROR "FSDP_CUDA is ON, but it needs ${what}.")
    endif()
    set(level STATUS)
    if(CUDAToolkit_FOUND)  # Then a GPU is probably expected to work.
      set(level WARNING)
    endif()
    message(${level} "Building without the CUDA back end, which needs ${what}")
    return()
  endif()
endmacro()

find_package(CUDAToolkit 12 QUIET)
fsdp_cuda_needs(CUDAToolkit_FOUND "a CUDA toolkit, 12 or newer (set CUDAToolkit_ROOT)")
include(NvidiaLibraries)
fsdp_cuda_needs(FSDP_CUBLASLT_LIBRARY "cuBLAS (${FSDP_WHEELS_REMEDY})")
fsdp_cuda_needs(FSDP_NCCL_LIBRARY "NCCL (set NCCL_ROOT, or ${FSDP_WHEELS_REMEDY})")

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
fsdp_cuda_needs(CUDAToolkit_NVCC_EXECUTABLE "nvcc")
if(FSDP_CUDA STREQUAL AUTO AND NOT DEFINED FSDP_NVCC_WORKS)
  # A toolkit refuses host compilers newer than itself, which must not cost anyone the CPU build.
  file(WRITE ${PROJECT_BINARY_DIR}/nvcc_probe.cu "__global__ void probe() {}\n")
  set(host_compiler ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX} g++)
  list(GET host_compiler 0 host_compiler)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${host_compiler} -std=c++20 --ptx nvcc_probe.cu
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  if(status EQUAL 0)
    set(FSDP_NVCC_WORKS ON CACHE INTERNAL "")
  endif()
  fsdp_cuda_needs(FSDP_NVCC_WORKS "a host compiler that nvcc accepts (set CMAKE_CUDA_HOST_COMPILER)")
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  include(CudaArchitectures)
  fsdp_detect_cuda_architectures(architectures ${CUDAToolkit_NVCC_EXECUTABLE})
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "GPUs to compile for")
endif()
if(CMAKE_CXX_COMPILER_LAUNCHER AND NOT DEFINED CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
set(FSDP_WITH_CUDA ON)

add_library(fsdp_cuda_headers INTERFACE)
target_include_directories(fsdp_cuda_headers SYSTEM INTERFACE
  ${CUDAToolkit_INCLUDE_DIRS} ${FSDP_CUBLASLT_INCLUDE_DIR} ${FSDP_NCCL_INCLUDE_DIR})

# Also sets FSDP_WITH_CUDNN, and makes fsdp_fused_attention, for the real plug-in to link.
include(${PROJECT_SOURCE_DIR}/kernels/cuda/sources.cmake)

# Makes nvcc strict about the target's .cu files. A kernel that spills or uses local memory is a slow one.
function(fsdp_configure_nvcc target)
  # The standard is a flag because CMake knows C++20 for nvcc only from 3.25.2.
  # As on the CPU, a product is fused only where the source says so.
  set(options -std=c++20 --expt-relaxed-constexpr --fmad=false
    -Xcompiler=-Wall,-Wextra,-Werror=switch,-Wno-missing-field-initializers,-ffp-contract=off
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  if(FSDP_WERROR)
    list(APPEND options --Werror=all-warnings -Xcompiler=-Werror -Xptxas=--warning-as-error)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
endfunction()

# A module with the whole back end. The caller links it to CUDA's libraries, or to stand-ins for them.
function(fsdp_add_cuda_plugin target)
  add_library(${target} MODULE
    ${PROJECT_SOURCE_DIR}/platform/cuda/entry.cpp ${PROJECT_SOURCE_DIR}/collectives/nccl/fold.cu
    ${FSDP_CUDA_KERNEL_SOURCES})
  fsdp_configure(${target})
  target_compile_definitions(${target} PRIVATE FSDP_VERSION="${PROJECT_VERSION}")
  set_source_files_properties(${PROJECT_SOURCE_DIR}/kernels/cuda/backend.cpp PROPERTIES
    INCLUDE_DIRECTORIES ${FSDP_GENERATED_INCLUDE_DIR})
  target_link_libraries(${target} PRIVATE fsdp_nccl fmt::fmt)
  fsdp_export_only(${target} ${PROJECT_SOURCE_DIR}/cmake/module.map)
endfunction()
