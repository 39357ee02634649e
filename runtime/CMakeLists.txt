fsdp_add_layer(runtime
  cpu_device.cpp device.cpp dry_device.cpp dtype.cpp format.cpp hash.cpp host_stream.cpp log.cpp modules.cpp pool.cpp
  shape.cpp storage.cpp stream.cpp tensor.cpp timeline.cpp)
target_link_libraries(fsdp_runtime PRIVATE fsdp::xxhash Threads::Threads ${CMAKE_DL_LIBS})
