fsdp_add_suite(io SOURCES file_test.cpp safetensors_test.cpp text_test.cpp LINK fsdp::io)
