add_executable(resnet_logits resnet_logits.cpp)
fsdp_configure(resnet_logits)
target_link_libraries(resnet_logits PRIVATE fsdp::hub test_ranks)
set_target_properties(resnet_logits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
