# What parses users' text needs only io/, so that the fuzzers build without the rest.
fsdp_add_layer(text
  chat/jinja/access.cpp chat/jinja/builtins.cpp chat/jinja/evaluator.cpp chat/jinja/expression_parser.cpp
  chat/jinja/filters.cpp chat/jinja/formatting.cpp chat/jinja/lexer.cpp chat/jinja/methods.cpp chat/jinja/operators.cpp
  chat/jinja/print.cpp chat/jinja/sequence_filters.cpp chat/jinja/statement_parser.cpp chat/jinja/strings.cpp
  chat/jinja/template.cpp chat/jinja/tests.cpp chat/jinja/text.cpp chat/jinja/value.cpp
  chat/chat_format.cpp chat/chat_template.cpp chat/conventions.cpp chat/conversation.cpp chat/omissions.cpp
  chat/turns.cpp
  json_lines.cpp records.cpp shared_bytes.cpp
  text_encoding.cpp text_file.cpp token_stream.cpp
  tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/oniguruma.cpp tokenizer/pattern.cpp tokenizer/spec.cpp
  tokenizer/stages.cpp tokenizer/tokenizer.cpp tokenizer/unicode.cpp tokenizer/words.cpp
  records/cell.cpp records/chat_reader.cpp records/content.cpp records/fields.cpp records/marks.cpp
  records/preferences.cpp records/record_reader.cpp records/shape.cpp records/token_reader.cpp records/tools.cpp)
target_link_libraries(fsdp_text PUBLIC fsdp::io PRIVATE fsdp::icu fsdp::pcre2 fsdp::utf8proc)

# Likewise for the files that hold their text, records and tokens.
fsdp_add_layer(containers
  containers/arrow_loader.cpp containers/compression.cpp containers/csv.cpp containers/json_document.cpp
  containers/npy.cpp containers/table_layout.cpp data_file.cpp data_format.cpp)
target_link_libraries(fsdp_containers PUBLIC fsdp::text PRIVATE fsdp::archive fsdp::csv ZLIB::ZLIB ${CMAKE_DL_LIBS})

# See containers/arrow_module.h.
if(TARGET fsdp::arrow)
  add_library(fsdp_arrow MODULE containers/arrow_module.cpp)
  fsdp_configure(fsdp_arrow)
  target_compile_options(fsdp_arrow PRIVATE -O1)  # The time goes to Arrow itself, and to compiling its headers.
  target_link_libraries(fsdp_arrow PRIVATE fsdp::arrow nlohmann_json::nlohmann_json)
  fsdp_export_only(fsdp_arrow ${PROJECT_SOURCE_DIR}/cmake/module.map)
  fsdp_install_module(fsdp_arrow arrow)
else()
  file(REMOVE ${PROJECT_BINARY_DIR}/lib/fsdp/libfsdp_arrow.so)  # One from an earlier build would fall out of date.
endif()

# Likewise for their images.
fsdp_add_layer(image_files
  images/idx_file.cpp images/image.cpp images/image_file.cpp images/orientation.cpp images/resize.cpp)
target_link_libraries(fsdp_image_files PUBLIC fsdp::io
  PRIVATE fsdp::text fsdp::exif fsdp::stb fsdp::webp_demux fsdp::webp ZLIB::ZLIB)

fsdp_add_layer(data
  cache_folder.cpp data.cpp data_paths.cpp dataset.cpp open_text.cpp sample_order.cpp sequences.cpp splits.cpp
  pair_dataset.cpp text_datasets.cpp token_cache.cpp
  tokenizer/model_templates.cpp tokenizer/model_tokenizer.cpp tokenizer/public_tokenizer.cpp
  tokenizer/settings.cpp
  images/class_folders.cpp images/folder_listing.cpp images/idx_folder.cpp images/image_data.cpp images/image_loader.cpp
  images/image_datasets.cpp images/image_set.cpp images/preprocess.cpp)
target_link_libraries(fsdp_data PUBLIC fsdp::hub fsdp::containers fsdp::image_files PRIVATE Threads::Threads)
