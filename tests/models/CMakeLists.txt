fsdp_add_test_library(model_references gpt2_reference.cpp llama_reference.cpp)
target_link_libraries(model_references PUBLIC fsdp::hub)

fsdp_add_suite(models
  SOURCES checks.cpp decoder_test.cpp exact_images.cpp family_test.cpp gpt2_test.cpp memory_test.cpp predictor_test.cpp
          resnet_test.cpp spatial_bottleneck_test.cpp swav_reference.cpp swav_test.cpp
  LINK model_references test_ranks)
