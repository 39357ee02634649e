# The part of the plug-in that needs no nvcc, compiled once for the real one and the emulated one.
set(runtime_sources check.cpp context.cpp cuda_device.cpp cuda_stream.cpp gpu_clock.cpp nvtx.cpp uploader.cpp)
set(nccl_sources handle.cpp nccl_communicator.cpp operations.cpp staged_communicator.cpp watchdog.cpp)
list(TRANSFORM runtime_sources PREPEND ${PROJECT_SOURCE_DIR}/runtime/cuda/)
list(TRANSFORM nccl_sources PREPEND ${PROJECT_SOURCE_DIR}/collectives/nccl/)
add_library(fsdp_cuda_host STATIC ${runtime_sources} ${nccl_sources})
fsdp_configure(fsdp_cuda_host)
target_link_libraries(fsdp_cuda_host PUBLIC fsdp::collectives fsdp_cuda_headers ${CMAKE_DL_LIBS} PRIVATE fmt::fmt)

fsdp_add_cuda_plugin(fsdp_cuda)
fsdp_configure_nvcc(fsdp_cuda)
target_link_libraries(fsdp_cuda PRIVATE CUDA::cudart CUDA::cublasLt ${FSDP_NCCL_LIBRARY} ${FSDP_CUDA_KERNEL_LIBRARIES})
fsdp_install_module(fsdp_cuda cuda)
