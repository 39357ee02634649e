fsdp_add_test_library(gpt2_reference gpt2_reference.cpp)
target_link_libraries(gpt2_reference PUBLIC fsdp::models)

fsdp_add_suite(models
  SOURCES checks.cpp exact_images.cpp gpt2_test.cpp llama_config_test.cpp llama_reference.cpp
          llama_test.cpp memory_test.cpp model_source_test.cpp resnet_test.cpp spatial_bottleneck_test.cpp
          swav_reference.cpp swav_test.cpp
  LINK gpt2_reference test_ranks)
