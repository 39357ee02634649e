# What parses users' text needs only io/, so that the fuzzers build without the rest.
fsdp_add_layer(text
  chat/chat_format.cpp chat/lexer.cpp chat/template.cpp chat/value.cpp
  data_format.cpp json_lines.cpp record_reader.cpp records.cpp shared_bytes.cpp
  text_encoding.cpp text_file.cpp token_stream.cpp
  tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/pattern.cpp tokenizer/spec.cpp tokenizer/tokenizer.cpp
  tokenizer/unicode.cpp)
target_link_libraries(fsdp_text PUBLIC fsdp::io PRIVATE fsdp::pcre2 fsdp::utf8proc)

# Likewise for their images.
fsdp_add_layer(image_files
  images/idx_file.cpp images/image.cpp images/image_file.cpp images/orientation.cpp images/resize.cpp)
target_link_libraries(fsdp_image_files PUBLIC fsdp::io
  PRIVATE fsdp::text fsdp::exif fsdp::stb fsdp::webp_demux fsdp::webp ZLIB::ZLIB)

fsdp_add_layer(data
  data.cpp dataset.cpp open_text.cpp sample_order.cpp text_datasets.cpp token_cache.cpp
  tokenizer/model_tokenizer.cpp tokenizer/public_tokenizer.cpp
  tokenizer/settings.cpp
  images/class_folders.cpp images/folder_listing.cpp images/idx_folder.cpp images/image_data.cpp images/image_loader.cpp
  images/image_datasets.cpp images/image_set.cpp images/preprocess.cpp)
target_link_libraries(fsdp_data PUBLIC fsdp::hub fsdp::text fsdp::image_files PRIVATE Threads::Threads)
