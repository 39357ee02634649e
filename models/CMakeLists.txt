# A family of decoders is a file in families/. docs/extending.md shows one.
file(GLOB families CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} families/*.cpp)
list(TRANSFORM families REPLACE "families/(.*)\\.cpp" "\\1_family" OUTPUT_VARIABLE descriptions)
set(FSDP_GENERATED_INCLUDE_DIR ${CMAKE_CURRENT_BINARY_DIR})
fsdp_list_functions(families.h fsdp/models/family.h fsdp::models DescribeFamily kFamilyDescriptions "${descriptions}")

fsdp_add_layer(models
  architectures.cpp decoder.cpp decoder_block.cpp family.cpp gpt2.cpp image_config.cpp mlp.cpp model.cpp regnet.cpp
  resnet.cpp rope.cpp spatial_bottleneck.cpp swav.cpp ${families})
target_include_directories(fsdp_models PRIVATE ${FSDP_GENERATED_INCLUDE_DIR})
target_link_libraries(fsdp_models PUBLIC fsdp::nn PRIVATE nlohmann_json::nlohmann_json)
