fsdp_add_suite(io SOURCES file_test.cpp hub_cache_test.cpp safetensors_test.cpp text_test.cpp LINK fsdp::io)
