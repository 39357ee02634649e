add_subdirectory(../parity parity)

# Runs the executable, directly and under mpirun.
fsdp_add_test_library(test_command command.cpp plan_sample.cpp)
target_link_libraries(test_command PUBLIC test_expect test_image_files)
add_dependencies(test_command fsdp_cli)
fsdp_add_suite(command
  SOURCES bad_input_test.cpp command_test.cpp hosts_test.cpp image_command_test.cpp plan_test.cpp resume_test.cpp
    data_command_test.cpp earlier_release_test.cpp early_end_test.cpp run_folder_test.cpp tokenize_test.cpp tuning_test.cpp
  LINK test_command fsdp::sharding)
set_source_files_properties(earlier_release_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "FSDP_STORED_RUNS=\"${CMAKE_CURRENT_SOURCE_DIR}/stored/release-0.1.0\"")
set_source_files_properties(hosts_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "FSDP_TWO_HOSTS=\"${PROJECT_SOURCE_DIR}/scripts/two-hosts\"")
set_source_files_properties(command.cpp PROPERTIES COMPILE_DEFINITIONS
  "FSDP_EXECUTABLE=\"$<TARGET_FILE:fsdp_cli>\";FSDP_MPIRUN=\"${MPIEXEC_EXECUTABLE}\"")
fsdp_add_suite(defaults
  SOURCES defaults_test.cpp habits_test.cpp launch_test.cpp rounding_test.cpp
  LINK test_command fsdp::platform fsdp::sharding)
