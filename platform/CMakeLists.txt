fsdp_add_layer(platform driver.cpp dry_platform.cpp job_limits.cpp platform.cpp plugin.cpp)
target_compile_definitions(fsdp_platform PRIVATE FSDP_VERSION="${PROJECT_VERSION}")
target_link_libraries(fsdp_platform PUBLIC fsdp::collectives PRIVATE ${CMAKE_DL_LIBS})

fsdp_add_layer(connect connect.cpp)
target_link_libraries(fsdp_connect PUBLIC fsdp::platform fsdp::mpi)

fsdp_add_layer(selftest selftest.cpp)
target_link_libraries(fsdp_selftest PRIVATE fsdp::collective_checks)

if(FSDP_WITH_CUDA)
  add_subdirectory(cuda)
endif()
