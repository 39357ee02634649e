fsdp_add_layer(onednn cpu/convolution_plan.cpp cpu/gemm.cpp)
target_link_libraries(fsdp_onednn PUBLIC fsdp::runtime PRIVATE fsdp::dnnl OpenMP::OpenMP_CXX)

# See cpu/onednn_module.h.
add_library(fsdp_onednn_module MODULE cpu/onednn_module.cpp)
fsdp_configure(fsdp_onednn_module)
target_link_libraries(fsdp_onednn_module PRIVATE fsdp::onednn)
fsdp_export_only(fsdp_onednn_module ${PROJECT_SOURCE_DIR}/cmake/module.map)
set_target_properties(fsdp_onednn_module PROPERTIES OUTPUT_NAME fsdp_onednn)
fsdp_install_module(fsdp_onednn_module core)

fsdp_add_layer(kernels
  batch_norm.cpp call_work.cpp distributions.cpp dry_backend.cpp elementwise.cpp layers.cpp losses.cpp operands.cpp
  optimizers.cpp sums.cpp transformer.cpp vision.cpp
  cpu/backend.cpp cpu/context.cpp cpu/convolution.cpp cpu/dispatch.cpp cpu/unfolded_convolution.cpp
  cpu/workspace.cpp cuda/workspace.cpp)
target_link_libraries(fsdp_kernels PUBLIC fsdp::runtime PRIVATE fsdp::onednn hwy::hwy OpenMP::OpenMP_CXX)
# It includes itself once for each instruction set.
set_source_files_properties(cpu/dispatch.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# These checks pin every inlined vector temporary to memory, which multiplies this file's compile time. Its accesses
# to tensors and its arithmetic stay checked.
if(FSDP_SANITIZE MATCHES address)
  set_source_files_properties(cpu/dispatch.cpp PROPERTIES COMPILE_OPTIONS
    "-fno-sanitize-address-use-after-scope;-fno-sanitize=null,alignment,pointer-overflow,vptr,object-size")
endif()
