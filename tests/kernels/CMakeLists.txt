fsdp_add_suite(kernels
  SOURCES attention_test.cpp batch_norm_test.cpp calls_test.cpp convolution_test.cpp cpu_test.cpp distributions_test.cpp
          elementwise_test.cpp errors_test.cpp gemm_test.cpp large_test.cpp layers_test.cpp losses_test.cpp
          optimizers_test.cpp pooling_test.cpp random_test.cpp sums_test.cpp transformer_test.cpp workbench.cpp workspace_watch.cpp
          axis_test.cpp map_test.cpp experts_test.cpp causal_conv1d_test.cpp delta_rule_test.cpp nf4_test.cpp
  LINK test_ranks hwy::hwy OpenMP::OpenMP_CXX)

# The tests above use the processor's widest vectors. These run them all again on the narrower targets, which a
# sanitizer's build leaves out.
if(NOT FSDP_SANITIZE)
  foreach(simd AVX2 portable)
    add_test(NAME kernels.simd_${simd} COMMAND kernels_test --gtest_brief=1)
    set_tests_properties(kernels.simd_${simd} PROPERTIES LABELS kernels TIMEOUT 300 ENVIRONMENT FSDP_TEST_SIMD=${simd})
  endforeach()
endif()

# Where cuBLASLt has no algorithm for a bias or for odd rows, matmuls take another way.
if(FSDP_WITH_CUDA)
  add_test(NAME emulated.kernels.plain_matmuls COMMAND kernels_test --gtest_brief=1 --gtest_filter=Kernel.Matmul*)
  fsdp_run_emulated(emulated.kernels.plain_matmuls 0)
  set_property(TEST emulated.kernels.plain_matmuls APPEND PROPERTY ENVIRONMENT FSDP_EMULATOR_CUBLAS=plain)
endif()
