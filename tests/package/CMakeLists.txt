# scripts/test-package builds the examples against the installed package. These are for clang-tidy and for editors.
file(GLOB examples RELATIVE ${PROJECT_SOURCE_DIR}/examples ${PROJECT_SOURCE_DIR}/examples/*/main.c*)
if(NOT TARGET libtorch)
  list(FILTER examples EXCLUDE REGEX libtorch)
endif()
list(TRANSFORM examples PREPEND ${PROJECT_SOURCE_DIR}/examples/)
add_library(examples OBJECT EXCLUDE_FROM_ALL ${examples})
fsdp_configure(examples)
target_compile_definitions(examples PRIVATE SHARDED)
target_link_libraries(examples PRIVATE fsdp::fsdp $<TARGET_NAME_IF_EXISTS:libtorch>)

add_test(NAME package.ExportsWhatTheHeadersDeclareAndNothingElse
  COMMAND ${CMAKE_COMMAND} -DSCRIPT=${PROJECT_SOURCE_DIR}/package/exports.cmake -DWORK=${CMAKE_CURRENT_BINARY_DIR}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake)
set_tests_properties(package.ExportsWhatTheHeadersDeclareAndNothingElse PROPERTIES LABELS package TIMEOUT 60)

add_test(NAME package.TheGuidesQuoteCodeThatIsCompiled
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/quotes_test.cmake)
set_tests_properties(package.TheGuidesQuoteCodeThatIsCompiled PROPERTIES LABELS package TIMEOUT 60)
