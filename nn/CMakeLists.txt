fsdp_add_layer(nn
  autograd.cpp batch_norm.cpp clustering.cpp context.cpp fully_shard.cpp functional.cpp group.cpp halo_convolution.cpp
  layers.cpp linear.cpp module.cpp parked_tensors.cpp recompute.cpp activation_allocator.cpp transformer.cpp variable.cpp vision.cpp weighted.cpp
  update.cpp wrap.cpp)
target_link_libraries(fsdp_nn PUBLIC fsdp::job)
