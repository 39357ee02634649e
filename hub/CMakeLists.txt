fsdp_add_layer(hub adapter.cpp kept_files.cpp merge.cpp model_source.cpp presets.cpp pretrained.cpp
  download/cache_writer.cpp download/connection.cpp download/fetch.cpp download/remote_model.cpp download/snapshot.cpp
  download/together.cpp)
target_compile_options(fsdp_hub PRIVATE -O1)  # The time goes to the network and to the layers below.
set_source_files_properties(merge.cpp PROPERTIES COMPILE_OPTIONS -O3)  # Its loops pass over whole models.
target_link_libraries(fsdp_hub PUBLIC fsdp::models PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# See download/module.h.
add_library(fsdp_download MODULE download/module.cpp)
fsdp_configure(fsdp_download)
target_compile_options(fsdp_download PRIVATE -O1)
target_link_libraries(fsdp_download PRIVATE fsdp::curl fsdp::crypto)
fsdp_export_only(fsdp_download ${PROJECT_SOURCE_DIR}/cmake/module.map)
fsdp_install_module(fsdp_download core)
