// The state that a torch::optim optimizer keeps for one parameter, as named fields.
#pragma once

#include "tensors.h"

namespace fsdp::libtorch::detail {

using StateFields = std::map<std::string, c10::IValue>;

/// Both leave out the tensors that are undefined. For LibTorch's own optimizers they share the tensors. Any other state
/// passes through its serialize(), which copies them.
StateFields read_fields(torch::optim::OptimizerParamState& state);
void write_fields(torch::optim::OptimizerParamState& state, const StateFields& fields);

/// These pass a group's options through their serialize(). Options that have none are written as no bytes.
std::string write_options(const torch::optim::OptimizerOptions& options);
void read_options(torch::optim::OptimizerOptions& options, const std::string& bytes);

}  // namespace fsdp::libtorch::detail
