fsdp_add_test_library(small_tokenizer small_tokenizer.cpp)
target_link_libraries(small_tokenizer PUBLIC fsdp::data)

fsdp_add_suite(data SOURCES chat_test.cpp LINK small_tokenizer)
