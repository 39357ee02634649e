fsdp_add_test_library(test_image_files image_files.cpp)
target_link_libraries(test_image_files PRIVATE fsdp::stb ZLIB::ZLIB)

fsdp_add_suite(data
  SOURCES chat_test.cpp containers_test.cpp data_paths_test.cpp image_data_test.cpp jinja_test.cpp
    public_tokenizer_test.cpp small_tokenizer.cpp text_data_test.cpp token_cache_test.cpp token_stream_test.cpp
    tokenizer_test.cpp
  LINK fsdp::archive fsdp::data test_image_files test_ranks fmt::fmt)

fsdp_add_suite(records
  SOURCES preferences_test.cpp record_reader_test.cpp record_shapes_test.cpp sentencepiece_test.cpp
  LINK fsdp::text test_expect fmt::fmt)

add_subdirectory(../fuzz fuzz)
