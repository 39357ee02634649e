include(${PROJECT_SOURCE_DIR}/kernels/operations.cmake)

# Sets `result` to generated files that each include a few of the given .cu files. nvcc spends longer on CUDA's headers
# than on most kernels, and CMake batches CUDA sources by itself only from version 3.31.
function(fsdp_write_cuda_batches result)
  set(files_per_batch 6)
  math(EXPR last "${ARGC} - 2")
  foreach(index RANGE 0 ${last} ${files_per_batch})
    list(SUBLIST ARGN ${index} ${files_per_batch} files)
    list(JOIN files "\"\n#include \"" files)
    set(batch ${PROJECT_BINARY_DIR}/kernels/Unity/cuda_batch_${index}.cu)
    file(CONFIGURE OUTPUT ${batch} CONTENT "#include \"${files}\"\n" @ONLY)
    list(APPEND batches ${batch})
  endforeach()
  set(${result} ${batches} PARENT_SCOPE)
endfunction()

# These are compiled twice: by nvcc, and by the host compiler for the emulated GPU.
fsdp_operation_files(cuda_kernels cuda*.cu)
if(NOT DEFINED CMAKE_UNITY_BUILD)
  fsdp_write_cuda_batches(cuda_kernels ${cuda_kernels})
endif()
fsdp_operation_files(FSDP_CUDA_KERNEL_SOURCES cuda*.cpp)
list(APPEND FSDP_CUDA_KERNEL_SOURCES ${cuda_kernels})
list(APPEND FSDP_CUDA_KERNEL_SOURCES ${CMAKE_CURRENT_LIST_DIR}/backend.cpp ${CMAKE_CURRENT_LIST_DIR}/blas.cpp)
list(TRANSFORM FSDP_OPERATIONS PREPEND load_ OUTPUT_VARIABLE cuda_loaders)
fsdp_list_functions(cuda_loaders.h kernels/cuda/run.h fsdp::kernels::cuda Loader kLoaders "${cuda_loaders}")

if(FSDP_CUDNN_LIBRARY AND FSDP_NVRTC_LIBRARY)
  set(FSDP_WITH_CUDNN ON)
  target_include_directories(fsdp_cuda_headers SYSTEM INTERFACE ${FSDP_CUDNN_INCLUDE_DIR} ${FSDP_NVRTC_INCLUDE_DIR})
  list(APPEND FSDP_CUDA_KERNEL_SOURCES ${PROJECT_SOURCE_DIR}/kernels/convolution/cudnn_convolver.cpp)
else()
  set(FSDP_WITH_CUDNN OFF)
  message(STATUS "GPU convolution: none, as cuDNN 9 or NVRTC was not found")
  list(APPEND FSDP_CUDA_KERNEL_SOURCES ${PROJECT_SOURCE_DIR}/kernels/convolution/no_cudnn_convolver.cpp)
endif()

add_library(fsdp_fused_attention STATIC)
fsdp_configure(fsdp_fused_attention)
target_link_libraries(fsdp_fused_attention PRIVATE fsdp_cuda_headers)
if(FSDP_CUDNN_FRONTEND_INCLUDE_DIR AND FSDP_WITH_CUDNN)
  message(STATUS "GPU attention: cuDNN's fused kernels, and tiled matmuls where they do not apply")
  target_sources(fsdp_fused_attention PRIVATE ${PROJECT_SOURCE_DIR}/kernels/attention/cudnn_attention.cpp)
  target_include_directories(fsdp_fused_attention SYSTEM PRIVATE ${FSDP_CUDNN_FRONTEND_INCLUDE_DIR})
  target_compile_definitions(fsdp_fused_attention PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_compile_options(fsdp_fused_attention PRIVATE -O1)  # Mostly graph building, which is slow to compile.
  target_link_libraries(fsdp_fused_attention PRIVATE
    ${FSDP_CUDNN_LIBRARY} ${FSDP_NVRTC_LIBRARY} CUDA::cudart fsdp::runtime fmt::fmt)
else()
  message(WARNING "GPU attention will run tiled, which is slower, as cuDNN 9, NVRTC or cudnn-frontend was not found. "
    "For the fused kernels, ${FSDP_WHEELS_REMEDY}")
  target_sources(fsdp_fused_attention PRIVATE ${PROJECT_SOURCE_DIR}/kernels/attention/no_cudnn_attention.cpp)
endif()
