include(Mpirun)

fsdp_add_test_library(test_mpi_main mpi_main.cpp)
target_link_libraries(test_mpi_main PUBLIC fsdp::fsdp test_expect)

function(fsdp_add_binding_test name)
  add_executable(${name}_test ${ARGN})
  fsdp_configure(${name}_test)
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE test_mpi_main)
  foreach(ranks 1 2 3)
    fsdp_add_mpirun_test(bindings.${name}.ranks_${ranks} RANKS ${ranks} LABEL bindings
      COMMAND ${name}_test --gtest_brief=1)
  endforeach()
endfunction()

fsdp_add_binding_test(c_interface c_failures_test.cpp c_own_state_test.cpp c_plan_test.cpp c_training_test.cpp toy.cpp)
if(FSDP_WITH_CUDA)
  target_compile_definitions(c_interface_test PRIVATE FSDP_HAS_EMULATOR)
  target_link_libraries(c_interface_test PRIVATE fsdp_emulator)
  add_dependencies(c_interface_test fsdp_cuda_emulated)
  foreach(seed 0 1)
    fsdp_add_mpirun_test(emulated.bindings.seed_${seed} RANKS 2
      COMMAND c_interface_test --gtest_brief=1 --gtest_filter=${FSDP_DEVICE_TESTS})
    fsdp_run_emulated(emulated.bindings.seed_${seed} ${seed})
  endforeach()
endif()

# scripts/test --parity names its Python's torch. LibTorch's own CMake package would change this project's flags, and in
# a build for CUDA insists on a toolkit.
set(FSDP_TEST_TORCH "" CACHE PATH "The folder of a torch package or of LibTorch, to test the adapter with")
if(FSDP_TEST_TORCH AND NOT FSDP_SANITIZE)
  file(REAL_PATH ${FSDP_TEST_TORCH}/lib/libtorch_cpu.so library)  # In a conda environment, it is in the prefix.
  cmake_path(GET library PARENT_PATH lib)
  add_library(libtorch INTERFACE)
  target_include_directories(libtorch SYSTEM INTERFACE ${lib}/../include ${lib}/../include/torch/csrc/api/include)
  target_link_libraries(libtorch INTERFACE ${library} ${lib}/libc10.so)
  target_link_options(libtorch INTERFACE LINKER:--allow-shlib-undefined)  # It may bring a newer libstdc++.

  fsdp_add_binding_test(torch
    torch_buffers_test.cpp torch_optimizer_test.cpp torch_test.cpp torch_units_test.cpp torch_weights_test.cpp)
  target_link_libraries(torch_test PRIVATE fsdp::torch libtorch)
  fsdp_compile_in_batches(torch_test 8 EXCEPT ${PROJECT_SOURCE_DIR}/bindings/torch/torch.cpp)

  # gpu-check builds this program by itself. The target is for the linters.
  add_library(torch_device_check OBJECT EXCLUDE_FROM_ALL torch_device_check.cpp)
  fsdp_configure(torch_device_check)
  target_link_libraries(torch_device_check PRIVATE fsdp::fsdp libtorch)
endif()
