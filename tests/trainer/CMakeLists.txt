fsdp_add_suite(trainer
  SOURCES expert_export_test.cpp loop_test.cpp metrics_log_test.cpp packing_test.cpp public_trainer_test.cpp
          sampler_test.cpp tuning_test.cpp
  LINK fsdp::trainer model_references test_ranks)
