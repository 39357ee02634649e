# These are a part of the installed library.
fsdp_add_layer(vision_models regnet.cpp spatial_bottleneck.cpp swav.cpp)
target_link_libraries(fsdp_vision_models PUBLIC fsdp::nn)

fsdp_add_layer(models
  config.cpp gpt2.cpp image_config.cpp language_model.cpp llama.cpp mlp.cpp model_source.cpp presets.cpp
  resnet.cpp rope.cpp)
target_link_libraries(fsdp_models PUBLIC fsdp::vision_models)
