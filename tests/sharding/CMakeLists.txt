fsdp_add_suite(sharding
  SOURCES checkpoint_test.cpp dicts_test.cpp engine_test.cpp file_faults.cpp layout_test.cpp offload_test.cpp
    optimizer_test.cpp state_dict_test.cpp toy.cpp expert_files_test.cpp
  LINK fsdp::job test_ranks)
target_link_options(sharding_test PRIVATE LINKER:--wrap=pwrite,--wrap=fsync,--wrap=rename,--wrap=renameat2)
set_source_files_properties(checkpoint_test.cpp PROPERTIES
  COMPILE_DEFINITIONS FSDP_STORED="${CMAKE_CURRENT_SOURCE_DIR}/stored")
