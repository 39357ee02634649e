find_package(GTest REQUIRED)
include(GoogleTest)

add_subdirectory(layering)

function(fsdp_add_test_library name)
  add_library(${name} STATIC ${ARGN})
  fsdp_configure(${name})
  fsdp_compile_in_batches(${name} 8)
  target_link_libraries(${name} PUBLIC GTest::gtest fmt::fmt)
endfunction()

fsdp_add_test_library(test_expect support/expect.cpp)
target_link_libraries(test_expect PUBLIC fsdp::io)
fsdp_add_test_library(test_ranks support/ranks.cpp)
target_link_libraries(test_ranks PUBLIC fsdp::platform)

if(FSDP_WITH_CUDA)
  add_subdirectory(emulator)
endif()

# fsdp_add_suite(NAME SOURCES ... LINK ...) builds NAME_test, whose tests have the label NAME. Tests in a suite whose
# name starts with Slow have the label slow instead, and run only under scripts/test --all.
# The suites of the layers that compute on a device also run on the emulated GPU, with the label emulated.
function(fsdp_add_suite name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  fsdp_configure(${name}_test)
  fsdp_compile_in_batches(${name}_test 8)
  # Tests spend their time in the library, and in being compiled, which under a sanitizer takes twice as long at -O1.
  if(FSDP_SANITIZE)
    target_compile_options(${name}_test PRIVATE -Og)
  else()
    target_compile_options(${name}_test PRIVATE -O1)
  endif()
  target_link_libraries(${name}_test PRIVATE ${ARG_LINK} test_expect GTest::gtest_main)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 TEST_FILTER -Slow*
    TEST_PREFIX ${name}. PROPERTIES LABELS ${name} TIMEOUT 300)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 TEST_FILTER Slow*
    TEST_PREFIX ${name}. PROPERTIES LABELS slow TIMEOUT 1200)
  if(FSDP_WITH_CUDA AND name IN_LIST FSDP_LAYERS AND NOT name MATCHES "^(runtime|io|platform|data)$")
    fsdp_add_emulated_runs(${name})
  endif()
endfunction()

foreach(layer IN LISTS FSDP_LAYERS)
  add_subdirectory(${layer})
endforeach()
