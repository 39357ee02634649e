fsdp_add_layer(nn
  activation_allocator.cpp autograd.cpp batch_norm.cpp broadcast.cpp clustering.cpp context.cpp custom_op.cpp
  documents.cpp elementwise.cpp fully_shard.cpp functional.cpp group.cpp halo_convolution.cpp layers.cpp linear.cpp
  linear_cross_entropy.cpp matmul.cpp module.cpp parked_tensors.cpp rearrange.cpp recompute.cpp reductions.cpp rope.cpp
  transformer.cpp update.cpp variable.cpp vision.cpp weighted.cpp wrap.cpp writable.cpp experts.cpp delta_net.cpp
  lora.cpp)
target_link_libraries(fsdp_nn PUBLIC fsdp::job)
