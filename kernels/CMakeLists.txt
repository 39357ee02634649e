include(${CMAKE_CURRENT_SOURCE_DIR}/operations.cmake)

fsdp_operation_files(onednn_sources onednn_*.cpp)
fsdp_add_layer(onednn cpu/gemm.cpp ${onednn_sources})
target_link_libraries(fsdp_onednn PUBLIC fsdp::runtime PRIVATE fsdp::dnnl OpenMP::OpenMP_CXX)

# See cpu/onednn_module.h.
add_library(fsdp_onednn_module MODULE cpu/onednn_module.cpp)
fsdp_configure(fsdp_onednn_module)
target_link_libraries(fsdp_onednn_module PRIVATE fsdp::onednn)
fsdp_export_only(fsdp_onednn_module ${PROJECT_SOURCE_DIR}/cmake/module.map)
set_target_properties(fsdp_onednn_module PROPERTIES OUTPUT_NAME fsdp_onednn)
fsdp_install_module(fsdp_onednn_module core)

# Writes generated/BATCH.cpp, which compiles the CPU kernels of `operations`.
function(fsdp_write_cpu_batch batch operations)
  set(includes "")
  set(additions "")
  foreach(operation IN LISTS operations)
    set(type "")
    string(REPLACE _ ";" words ${operation})
    foreach(word IN LISTS words)
      string(SUBSTRING ${word} 0 1 initial)
      string(SUBSTRING ${word} 1 -1 rest)
      string(TOUPPER ${initial} initial)
      string(APPEND type ${initial}${rest})
    endforeach()
    string(APPEND includes "#include \"kernels/${operation}/cpu-inl.h\"\n")
    string(APPEND additions "  table.add<RunKernel>(call::${type}Calls());\n")
  endforeach()
  configure_file(cpu/batch.cpp.in ${FSDP_GENERATED_INCLUDE_DIR}/generated/${batch}.cpp @ONLY)
endfunction()

# The CPU kernels of a few operations are compiled together, because parsing Highway costs more than a small one does.
set(operations_per_batch 4)
list(LENGTH FSDP_OPERATIONS count)
math(EXPR last "${count} - 1")
foreach(index RANGE 0 ${last} ${operations_per_batch})
  list(SUBLIST FSDP_OPERATIONS ${index} ${operations_per_batch} operations)
  fsdp_write_cpu_batch(cpu_batch_${index} "${operations}")
  list(APPEND cpu_batches ${FSDP_GENERATED_INCLUDE_DIR}/generated/cpu_batch_${index}.cpp)
  list(APPEND cpu_loaders load_cpu_batch_${index})
endforeach()
fsdp_list_functions(cpu_loaders.h kernels/cpu/context.h fsdp::kernels::cpu Loader kLoaders "${cpu_loaders}")

fsdp_operation_files(host_sources *.cpp)
list(FILTER host_sources EXCLUDE REGEX "/(checks|(cuda|cudnn_|no_cudnn_|onednn_)[^/]*)\\.cpp$")
fsdp_add_layer(kernels
  dry_backend.cpp operands.cpp cpu/backend.cpp cpu/context.cpp cuda/workspace.cpp ${host_sources} ${cpu_batches})
fsdp_compile_in_batches(fsdp_kernels 24 EXCEPT ${cpu_batches})
target_include_directories(fsdp_kernels PRIVATE ${FSDP_GENERATED_INCLUDE_DIR})
target_link_libraries(fsdp_kernels PUBLIC fsdp::runtime PRIVATE fsdp::onednn hwy::hwy OpenMP::OpenMP_CXX)

# A sanitizer's build is tested where it is made, so it needs only that processor's instruction set.
if(FSDP_SANITIZE)
  set_property(SOURCE ${cpu_batches} APPEND PROPERTY COMPILE_OPTIONS -march=native -DHWY_COMPILE_ONLY_STATIC)
endif()
# These checks pin every inlined vector temporary to memory, which multiplies the kernels' compile time. Their accesses
# to tensors and their arithmetic stay checked.
if(FSDP_SANITIZE MATCHES address)
  set_property(SOURCE ${cpu_batches} APPEND PROPERTY COMPILE_OPTIONS
    -fno-sanitize-address-use-after-scope -fno-sanitize=null,alignment,pointer-overflow,vptr,object-size)
endif()

list(TRANSFORM FSDP_OPERATIONS APPEND _checks OUTPUT_VARIABLE check_lists)
fsdp_list_functions(check_lists.h kernels/selftest/bench.h fsdp::selftest CheckList kCheckLists "${check_lists}")
fsdp_operation_files(check_sources checks.cpp)
fsdp_add_layer(kernel_checks selftest/bench.cpp ${check_sources})
fsdp_compile_in_batches(fsdp_kernel_checks 32)
target_compile_options(fsdp_kernel_checks PRIVATE -O1)  # The checks only set up tensors, which is slow to optimise.
target_include_directories(fsdp_kernel_checks PRIVATE ${FSDP_GENERATED_INCLUDE_DIR})
target_link_libraries(fsdp_kernel_checks PUBLIC fsdp::kernels)
