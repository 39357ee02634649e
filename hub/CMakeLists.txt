fsdp_add_layer(hub model_source.cpp presets.cpp pretrained.cpp)
target_link_libraries(fsdp_hub PUBLIC fsdp::models)
