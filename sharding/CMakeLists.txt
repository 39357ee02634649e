# The manifest's parser needs only io/, so that its fuzzer builds without the rest.
fsdp_add_layer(manifest checkpoint/manifest.cpp)
target_link_libraries(fsdp_manifest PUBLIC fsdp::io)

fsdp_add_layer(sharding
  access_order.cpp flat_parameter.cpp clip.cpp engine.cpp engine_units.cpp disk_pipeline.cpp full_parameters.cpp
  gradient_reducer.cpp groups.cpp layout.cpp memory_use.cpp optimizer.cpp slots.cpp spec.cpp state_dict.cpp
  state_source.cpp shard_array.cpp offloader.cpp unfused_update.cpp update_rule.cpp weight_average.cpp
  weight_files.cpp weights_writer.cpp checkpoint/checkpoint.cpp checkpoint/checkpoint_writer.cpp checkpoint/series.cpp
  checkpoint/shared_folder.cpp checkpoint/snapshot_memory.cpp expert_tensors.cpp flat_parameter_weights.cpp muon.cpp
  weight_format.cpp)
target_link_libraries(fsdp_sharding PUBLIC fsdp::collectives fsdp::manifest)

# The package brings DLPack's one header along, so that its users need not install it.
configure_file(${FSDP_DLPACK_HEADER} ${PROJECT_BINARY_DIR}/include/fsdp/dlpack.h COPYONLY)

fsdp_add_layer(job ema.cpp job.cpp job_import.cpp job_saving.cpp job_state.cpp job_training.cpp process.cpp)
target_include_directories(fsdp_job SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/include)
target_link_libraries(fsdp_job PUBLIC fsdp::sharding fsdp::connect MPI::MPI_CXX)
