fsdp_add_layer(models
  gpt2.cpp image_config.cpp llama.cpp mlp.cpp model.cpp regnet.cpp resnet.cpp rope.cpp spatial_bottleneck.cpp swav.cpp)
target_link_libraries(fsdp_models PUBLIC fsdp::nn PRIVATE nlohmann_json::nlohmann_json)
