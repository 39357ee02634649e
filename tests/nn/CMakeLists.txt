fsdp_add_suite(nn
  SOURCES autograd_test.cpp batch_norm_test.cpp fully_shard_test.cpp job_test.cpp recompute_test.cpp scenario.cpp structure_test.cpp
    training_test.cpp transformer_test.cpp uneven_ranks_test.cpp vision_test.cpp
    custom_op_test.cpp habits_test.cpp head_test.cpp math_test.cpp update_test.cpp experts_test.cpp delta_net_test.cpp
    lora_test.cpp muon_test.cpp
  LINK fsdp::nn test_ranks)
