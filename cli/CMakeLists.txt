# The command is a client of the installed library, like any other program.
add_executable(fsdp_cli
  checkpoints.cpp command_line.cpp config_file.cpp download.cpp eval.cpp generate.cpp machine.cpp main.cpp
  option_parser.cpp other_trainers.cpp step_options.cpp plan.cpp tokenize.cpp train.cpp)
fsdp_configure(fsdp_cli)
fsdp_compile_in_batches(fsdp_cli 16)
# The command only parses and prints, which takes longer to optimise than it ever runs.
target_compile_options(fsdp_cli PRIVATE -O0)
target_link_libraries(fsdp_cli PRIVATE
  fsdp::fsdp fmt::fmt spdlog::spdlog CLI11::CLI11 nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
set_target_properties(fsdp_cli PROPERTIES
  OUTPUT_NAME fsdp
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
  INSTALL_RPATH $ORIGIN/../lib
  INSTALL_RPATH_USE_LINK_PATH ON)
if(FSDP_INSTALL)
  install(TARGETS fsdp_cli DESTINATION bin)
endif()
