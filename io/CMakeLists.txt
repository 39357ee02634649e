fsdp_add_layer(io file.cpp gguf.cpp hub_cache.cpp json.cpp model_config.cpp safetensors.cpp text.cpp)
target_link_libraries(fsdp_io PUBLIC fsdp::runtime nlohmann_json::nlohmann_json PRIVATE fsdp::icu fsdp::xxhash)
