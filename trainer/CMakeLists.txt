fsdp_add_layer(trainer
  dealer.cpp declared_model.cpp describe_run.cpp event_file.cpp image_model.cpp loop.cpp loss_totals.cpp machine.cpp
  metrics_log.cpp model_card.cpp model_files.cpp own_model.cpp progress.cpp run_folder.cpp run_record.cpp run_state.cpp run_writer.cpp
  run_writer_best.cpp schedule.cpp settings.cpp stop_signals.cpp task.cpp text_model.cpp tracer.cpp trainer.cpp
  training_run.cpp training_run_start.cpp adaptation.cpp dpo.cpp references.cpp
  gguf/convert.cpp gguf/cutting.cpp gguf/plan.cpp gguf/tensors.cpp gguf/vocabulary.cpp
  plan/capacity.cpp plan/dry_run.cpp plan/preview.cpp plan/report.cpp plan/search.cpp plan/stand_ins.cpp
  plan/start.cpp plan/strategy.cpp
  tools/bench.cpp tools/export.cpp tools/export_gguf.cpp tools/export_source.cpp
  tools/find_checkpoint.cpp tools/generate.cpp tools/generator.cpp
  tools/inference.cpp tools/inspect.cpp tools/merged_model.cpp tools/sampler.cpp tools/tokenize.cpp tools/workloads.cpp)
target_link_libraries(fsdp_trainer PUBLIC fsdp::data PRIVATE fsdp::selftest Threads::Threads)
