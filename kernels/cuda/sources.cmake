# Compiled twice: by nvcc, and by the host compiler for the emulated GPU.
set(FSDP_CUDA_KERNEL_SOURCES
  attention.cpp backend.cpp batch_norm.cu blas.cpp convolution.cpp distributions.cu elementwise.cu embedding.cu
  layer_norm.cu losses.cu matmul.cu optimizers.cu pooling.cu rms_norm.cu rope.cu sum_rows.cu sums.cu tiled_attention.cu
  transpose.cu)

if(FSDP_CUDNN_LIBRARY AND FSDP_NVRTC_LIBRARY)
  set(FSDP_WITH_CUDNN ON)
  target_include_directories(fsdp_cuda_headers SYSTEM INTERFACE ${FSDP_CUDNN_INCLUDE_DIR} ${FSDP_NVRTC_INCLUDE_DIR})
  list(APPEND FSDP_CUDA_KERNEL_SOURCES cudnn_convolver.cpp)
else()
  set(FSDP_WITH_CUDNN OFF)
  message(STATUS "GPU convolution: none, as cuDNN 9 or NVRTC was not found")
  list(APPEND FSDP_CUDA_KERNEL_SOURCES no_convolver.cpp)
endif()
list(TRANSFORM FSDP_CUDA_KERNEL_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)

add_library(fsdp_fused_attention STATIC)
fsdp_configure(fsdp_fused_attention)
target_link_libraries(fsdp_fused_attention PRIVATE fsdp_cuda_headers)
if(FSDP_CUDNN_FRONTEND_INCLUDE_DIR AND FSDP_WITH_CUDNN)
  message(STATUS "GPU attention: cuDNN's fused kernels, and tiled products where they do not apply")
  target_sources(fsdp_fused_attention PRIVATE ${CMAKE_CURRENT_LIST_DIR}/cudnn_attention.cpp)
  target_include_directories(fsdp_fused_attention SYSTEM PRIVATE ${FSDP_CUDNN_FRONTEND_INCLUDE_DIR})
  target_compile_definitions(fsdp_fused_attention PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_compile_options(fsdp_fused_attention PRIVATE -O1)  # Mostly graph building, which is slow to compile.
  target_link_libraries(fsdp_fused_attention PRIVATE
    ${FSDP_CUDNN_LIBRARY} ${FSDP_NVRTC_LIBRARY} CUDA::cudart fsdp::runtime fmt::fmt)
else()
  message(WARNING "GPU attention will run tiled, which is slower, as cuDNN 9, NVRTC or cudnn-frontend was not found. "
    "For the fused kernels, ${FSDP_WHEELS_REMEDY}")
  target_sources(fsdp_fused_attention PRIVATE ${CMAKE_CURRENT_LIST_DIR}/no_fused_attention.cpp)
endif()
