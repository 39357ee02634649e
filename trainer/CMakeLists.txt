fsdp_add_layer(trainer
  image_task.cpp
  event_file.cpp machine.cpp metrics_log.cpp model_files.cpp progress.cpp regression_task.cpp run_folder.cpp
  run_record.cpp run_state.cpp task.cpp text_task.cpp tracer.cpp trainer.cpp)
target_link_libraries(fsdp_trainer PUBLIC fsdp::data PRIVATE fsdp::platform Threads::Threads)

add_executable(fsdp_cli
  commands/bench.cpp commands/command_line.cpp commands/config_file.cpp commands/declared_model.cpp
  commands/describe_run.cpp commands/eval.cpp commands/export.cpp commands/find_checkpoint.cpp commands/generate.cpp
  commands/image_model.cpp commands/inspect.cpp commands/main.cpp commands/option_parser.cpp commands/plan.cpp
  commands/selftest.cpp commands/setup.cpp commands/text_model.cpp commands/tokenize.cpp commands/train.cpp
  commands/default_schedule.cpp commands/resumed_options.cpp commands/signals.cpp commands/workloads.cpp
  plan/budget.cpp plan/capacity.cpp plan/dry_run.cpp plan/report.cpp plan/start.cpp plan/strategy.cpp)
fsdp_configure(fsdp_cli)
fsdp_compile_in_batches(fsdp_cli 16)
target_compile_definitions(fsdp_cli PRIVATE FSDP_VERSION="${PROJECT_VERSION}")
# Options are parsed once, and their code takes longer to optimise than the rest of the command.
set_source_files_properties(commands/command_line.cpp commands/config_file.cpp commands/option_parser.cpp
  PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(fsdp_cli PRIVATE
  fsdp::trainer fsdp::connect fsdp::selftest fsdp::standard_error fmt::fmt CLI11::CLI11 tomlplusplus::tomlplusplus)
set_target_properties(fsdp_cli PROPERTIES
  OUTPUT_NAME fsdp
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
  INSTALL_RPATH_USE_LINK_PATH ON)
if(FSDP_INSTALL)
  install(TARGETS fsdp_cli DESTINATION bin)
endif()
