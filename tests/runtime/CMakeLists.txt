fsdp_add_suite(runtime SOURCES pool_test.cpp stream_test.cpp tensor_test.cpp timeline_test.cpp LINK fsdp::runtime)
