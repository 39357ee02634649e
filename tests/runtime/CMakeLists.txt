fsdp_add_suite(runtime
  SOURCES file_test.cpp pool_test.cpp safetensors_test.cpp stream_test.cpp tensor_test.cpp text_test.cpp
    timeline_test.cpp
  LINK fsdp::runtime)
