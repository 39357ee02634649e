add_test(NAME platform.TheBuildHasNativeCodeForTheGpusAtHand COMMAND ${CMAKE_COMMAND}
  -DWORK=${CMAKE_CURRENT_BINARY_DIR}/stand-ins -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures_test.cmake)
set_tests_properties(platform.TheBuildHasNativeCodeForTheGpusAtHand PROPERTIES LABELS platform TIMEOUT 120)

if(NOT FSDP_WITH_CUDA)
  return()
endif()

# A library, as in the product, so that the emulator can poison the kernels' shared memory.
add_library(test_probes SHARED probes.cu)
fsdp_configure(test_probes)
fsdp_emulate(test_probes)
target_link_libraries(test_probes PUBLIC fsdp_emulator)

add_library(test_driver MODULE driver_stand_in.cpp)
fsdp_configure(test_driver)
target_link_libraries(test_driver PRIVATE fsdp_cuda_headers)
set_target_properties(test_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY driver)

fsdp_add_suite(platform
  SOURCES command_test.cpp cuda_device_test.cpp cuda_kernels_test.cpp emulator_test.cpp nccl_stand_in_test.cpp
          nccl_test.cpp ordering_test.cpp planner_test.cpp platform_test.cpp single_rank_test.cpp training_test.cpp
  LINK fsdp::trainer fsdp_cuda_runtime test_command test_probes test_ranks)
target_compile_definitions(platform_test PRIVATE
  FSDP_EMULATED_PLUGIN="$<TARGET_FILE:fsdp_cuda_emulated>"
  FSDP_STORED_RUNS="${CMAKE_CURRENT_SOURCE_DIR}/stored"
  FSDP_REAL_PLUGIN="$<TARGET_FILE:fsdp_cuda>"
  FSDP_DRIVER_STAND_IN_FOLDER="$<TARGET_FILE_DIR:test_driver>"
  FSDP_FOREIGN_LIBRARY="$<TARGET_FILE:test_probes>")
add_dependencies(platform_test fsdp_cuda fsdp_cuda_emulated test_driver)

# A program of its own, since the emulator's stand-ins would otherwise take the place of CUDA's libraries.
if(FSDP_WITH_CUDNN)
  fsdp_add_suite(nvrtc SOURCES nvrtc_test.cpp LINK fsdp_cuda_headers ${CMAKE_DL_LIBS})
  target_compile_definitions(nvrtc_test PRIVATE
    FSDP_REAL_PLUGIN="$<TARGET_FILE:fsdp_cuda>"
    FSDP_NVRTC_LIBRARY="${FSDP_NVRTC_LIBRARY}"
    FSDP_WORK_FOLDER="${CMAKE_CURRENT_BINARY_DIR}/nvrtc")
  add_dependencies(nvrtc_test fsdp_cuda)
endif()
