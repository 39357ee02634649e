fsdp_add_layer(bindings arguments.cpp collectives.cpp job.cpp state.cpp units.cpp updates.cpp)
target_compile_definitions(fsdp_bindings PRIVATE FSDP_VERSION="${PROJECT_VERSION}")
target_link_libraries(fsdp_bindings PUBLIC fsdp::job)
