#pragma once

#include <memory>

#include "collectives/communicator.h"
#include "collectives/options.h"
#include "runtime/cuda/cuda_device.h"

namespace fsdp {

/// Connects the GPUs of `host`'s ranks, each of which must have its own. Collective. The device must outlive the
/// result. A group of one rank does without NCCL.
///
/// Unless `deterministic`, sums of fp32 and fp64 are formed in NCCL's order. Each call is compared between the ranks by
/// their hosts, while the GPUs go ahead; no result reaches a host before its call has passed.
///
/// Two communicators whose calls start in different orders on different GPUs can deadlock. So this one and those split
/// from it must together be called in one order on all ranks, from one thread at a time, and each call waits for the
/// one before it. With NCCL_LAUNCH_ORDER_IMPLICIT=1, NCCL keeps that order itself, and lets the calls overlap.
std::unique_ptr<Communicator> make_nccl_communicator(CudaDevice& device, Communicator& host,
                                                     const CommunicatorOptions& options, bool deterministic);

}  // namespace fsdp
