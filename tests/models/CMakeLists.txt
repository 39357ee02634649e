fsdp_add_test_library(model_references gpt2_reference.cpp llama_reference.cpp)
target_link_libraries(model_references PUBLIC fsdp::hub)

fsdp_add_suite(models
  SOURCES checks.cpp exact_images.cpp gpt2_test.cpp llama_config_test.cpp
          llama_test.cpp memory_test.cpp resnet_test.cpp spatial_bottleneck_test.cpp
          swav_reference.cpp swav_test.cpp
  LINK model_references test_ranks)
