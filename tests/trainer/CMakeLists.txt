fsdp_add_suite(trainer
  SOURCES loop_test.cpp metrics_log_test.cpp packing_test.cpp public_trainer_test.cpp expert_export_test.cpp
  LINK fsdp::trainer model_references test_ranks)
