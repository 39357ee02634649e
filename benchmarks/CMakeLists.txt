find_package(benchmark REQUIRED)

add_executable(fsdp_benchmarks collectives.cpp kernels.cpp limits.cpp peak_fma.cpp)
fsdp_configure(fsdp_benchmarks)
target_link_libraries(fsdp_benchmarks PRIVATE fsdp::collectives fmt::fmt hwy::hwy benchmark::benchmark_main)
set_target_properties(fsdp_benchmarks PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

if(FSDP_BUILD_TESTS)
  add_test(NAME benchmarks.run COMMAND fsdp_benchmarks --benchmark_min_time=0)
  set_tests_properties(benchmarks.run PROPERTIES LABELS benchmarks TIMEOUT 300 FAIL_REGULAR_EXPRESSION ERROR)
endif()
