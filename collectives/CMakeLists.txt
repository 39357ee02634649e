fsdp_add_layer(collectives
  agreement.cpp collective.cpp communicator.cpp dry_communicator.cpp signature.cpp threads.cpp nccl/staging.cpp
  host/algorithms.cpp host/backoff.cpp host/exchange.cpp host/fabric.cpp host/host_communicator.cpp host/link.cpp
  host/job_status.cpp host/reducer.cpp host/relays.cpp host/ring_link.cpp host/waiter.cpp)
target_link_libraries(fsdp_collectives PUBLIC fsdp::io fsdp::kernels PRIVATE Threads::Threads)

# MpiJob has a library of its own, so that programs whose ranks are threads start where MPI is not installed.
fsdp_add_layer(mpi
  mpi/launcher.cpp mpi/mpi_fabric.cpp mpi/mpi_job.cpp mpi/mpi_link.cpp mpi/status_channel.cpp mpi/placement.cpp
  mpi/shared_region.cpp mpi/world.cpp)
target_link_libraries(fsdp_mpi PUBLIC fsdp::collectives PRIVATE MPI::MPI_CXX)

fsdp_add_layer(collective_checks checks.cpp)
target_link_libraries(fsdp_collective_checks PUBLIC fsdp::collectives fsdp::kernel_checks)
