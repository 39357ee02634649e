# Stand-ins for what the kernels call besides the runtime.
set(FSDP_EMULATOR_LIBRARY_SOURCES cublas_lt.cpp cudnn_attention.cpp elements.cpp loading.cpp)
set_source_files_properties(cublas_lt.cpp PROPERTIES COMPILE_OPTIONS -O3)
if(FSDP_WITH_CUDNN)
  list(APPEND FSDP_EMULATOR_LIBRARY_SOURCES cudnn.cpp nvrtc.cpp)
  set_source_files_properties(cudnn.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd")
endif()
