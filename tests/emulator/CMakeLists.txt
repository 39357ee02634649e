# The emulator stands in for libcudart, libnccl and the maths libraries. It is shared, so that a test and the plug-in
# that it loads see the same GPUs.
include(${CMAKE_CURRENT_SOURCE_DIR}/libraries.cmake)
add_library(fsdp_emulator SHARED
  cuda_runtime.cpp fiber.cpp grid.cpp machine.cpp memory.cpp nccl.cpp nccl_call.cpp nccl_network.cpp scheduler.cpp
  shared_memory.cpp ${FSDP_EMULATOR_LIBRARY_SOURCES})
fsdp_configure(fsdp_emulator)
fsdp_compile_in_batches(fsdp_emulator 16 EXCEPT grid.cpp nccl.cpp)
target_compile_options(fsdp_emulator PRIVATE -ftls-model=initial-exec)
target_link_libraries(fsdp_emulator PUBLIC fsdp_cuda_headers PRIVATE fmt::fmt Threads::Threads)
target_link_options(fsdp_emulator PRIVATE LINKER:-Bsymbolic-functions)

# fsdp_emulate(TARGET) gives the target's .cu files to the host compiler. As on a GPU, a misaligned access is fatal.
function(fsdp_emulate target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  set(options -include ${PROJECT_SOURCE_DIR}/tests/emulator/prelude.h -O2 -fno-strict-aliasing -Wno-unknown-pragmas)
  if(NOT FSDP_SANITIZE)
    list(APPEND options -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  endif()
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${options}")
  # These stand-ins hide those of CUDA's headers that only nvcc can read.
  set_source_files_properties(${sources} PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/tests/emulator/include)
  target_link_libraries(${target} PRIVATE fsdp_emulator)
endfunction()

fsdp_add_cuda_plugin(fsdp_cuda_emulated)
fsdp_emulate(fsdp_cuda_emulated)
set_source_files_properties(${PROJECT_SOURCE_DIR}/kernels/convolution/cuda.cpp PROPERTIES
  COMPILE_DEFINITIONS FSDP_CONVOLUTION_PIECE_NUMEL=262144)

# All streams late, all early, and only the engine's compute, gather or reduce stream early.
set(FSDP_EMULATOR_SEEDS 0 1 2 4 5 CACHE STRING "The schedules under which suites run on the emulated GPU")
set(FSDP_DEVICE_TESTS "-Cpu*:Host*:Slow*" CACHE INTERNAL "Selects the tests that hold on every device")

# Points a test at the emulated GPU. Odd seeds let the calls of different NCCL communicators overlap.
function(fsdp_run_emulated test seed)
  math(EXPR overlap "${seed} % 2")
  set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT
    FSDP_TEST_DEVICE=cuda FSDP_CUDA_PLUGIN=$<TARGET_FILE:fsdp_cuda_emulated> FSDP_EMULATOR_SEED=${seed}
    NCCL_LAUNCH_ORDER_IMPLICIT=${overlap})
  set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset:)
  set_tests_properties(${test} PROPERTIES LABELS emulated TIMEOUT 600)
endfunction()

# Runs a suite under each schedule, and once with all ranks on one GPU. Above the engine, which orders the streams, all
# runs but the first are slow tests.
function(fsdp_add_emulated_runs suite)
  add_dependencies(${suite}_test fsdp_cuda_emulated)
  set(command ${suite}_test --gtest_brief=1 --gtest_filter=${FSDP_DEVICE_TESTS})
  set(seeds ${FSDP_EMULATOR_SEEDS})
  if(suite STREQUAL collectives)  # It has few streams, and much data.
    list(SUBLIST seeds 0 2 seeds)
  elseif(suite STREQUAL kernels)  # It has one rank and one stream, so only the order of threads varies.
    list(SUBLIST seeds 0 1 seeds)
  endif()
  foreach(seed IN LISTS seeds)
    add_test(NAME emulated.${suite}.seed_${seed} COMMAND ${command})
    fsdp_run_emulated(emulated.${suite}.seed_${seed} ${seed})
    list(APPEND runs emulated.${suite}.seed_${seed})
  endforeach()
  if(NOT suite STREQUAL kernels)
    add_test(NAME emulated.${suite}.one_gpu COMMAND ${command})
    fsdp_run_emulated(emulated.${suite}.one_gpu 0)
    set_property(TEST emulated.${suite}.one_gpu APPEND PROPERTY ENVIRONMENT FSDP_EMULATOR_GPUS=1)
    list(APPEND runs emulated.${suite}.one_gpu)
  endif()
  if(suite STREQUAL nn)
    add_test(NAME emulated.nn.slow COMMAND nn_test --gtest_brief=1 --gtest_filter=Slow*-SlowHost*)
    fsdp_run_emulated(emulated.nn.slow 1)
    list(APPEND runs emulated.nn.slow)
  endif()
  if(NOT suite MATCHES "^(kernels|collectives|sharding)$")
    list(POP_FRONT runs)
    set_tests_properties(${runs} PROPERTIES LABELS slow TIMEOUT 1800)
  endif()
endfunction()
