fsdp_add_layer(runtime
  cpu_device.cpp device.cpp dry_device.cpp dtype.cpp format.cpp hash.cpp host_stream.cpp log.cpp modules.cpp pool.cpp
  shape.cpp storage.cpp stream.cpp tensor.cpp timeline.cpp)
target_link_libraries(fsdp_runtime PRIVATE fsdp::xxhash Threads::Threads ${CMAKE_DL_LIBS})

# Apart, so that the installed library, whose users have their own loggers, does not bring spdlog along.
fsdp_add_layer(standard_error log_standard_error.cpp)
target_link_libraries(fsdp_standard_error PUBLIC fsdp::runtime PRIVATE spdlog::spdlog)
