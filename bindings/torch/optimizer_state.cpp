#include "optimizer_state.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <sstream>

namespace fsdp::libtorch::detail {
namespace {

/// Shows `visit` each field of one of LibTorch's own states, with its name. Returns false for any other state.
template <class Visit>
bool visit_own_fields(torch::optim::OptimizerParamState& state, const Visit& visit) {
  namespace optim = torch::optim;
  const auto visit_adam = [&](auto& adam) {
    visit("step", adam.step());
    visit("exp_avg", adam.exp_avg());
    visit("exp_avg_sq", adam.exp_avg_sq());
    visit("max_exp_avg_sq", adam.max_exp_avg_sq());
  };
  if (auto* adam = dynamic_cast<optim::AdamParamState*>(&state)) {
    visit_adam(*adam);
  } else if (auto* adamw = dynamic_cast<optim::AdamWParamState*>(&state)) {
    visit_adam(*adamw);
  } else if (auto* sgd = dynamic_cast<optim::SGDParamState*>(&state)) {
    visit("momentum_buffer", sgd->momentum_buffer());
  } else if (auto* adagrad = dynamic_cast<optim::AdagradParamState*>(&state)) {
    visit("step", adagrad->step());
    visit("sum", adagrad->sum());
  } else if (auto* rmsprop = dynamic_cast<optim::RMSpropParamState*>(&state)) {
    visit("step", rmsprop->step());
    visit("square_avg", rmsprop->square_avg());
    visit("momentum_buffer", rmsprop->momentum_buffer());
    visit("grad_avg", rmsprop->grad_avg());
  } else {
    return false;
  }
  return true;
}

/// An archive can be read only once it has been saved.
torch::serialize::InputArchive reopen(torch::serialize::OutputArchive& written) {
  std::stringstream bytes;
  written.save_to(bytes);
  torch::serialize::InputArchive archive;
  archive.load_from(bytes);
  return archive;
}

}  // namespace

StateFields read_fields(torch::optim::OptimizerParamState& state) {
  StateFields fields;
  if (!visit_own_fields(state, [&](const char* name, const auto& field) { fields[name] = field; })) {
    torch::serialize::OutputArchive written;
    std::as_const(state).serialize(written);
    torch::serialize::InputArchive archive = reopen(written);
    for (const std::string& name : archive.keys()) archive.read(name, fields[name]);
  }
  std::erase_if(fields, [](const auto& each) { return each.second.isTensor() && !each.second.toTensor().defined(); });
  return fields;
}

void write_fields(torch::optim::OptimizerParamState& state, const StateFields& fields) {
  const auto assign = [&]<class Field>(const char* name, Field& field) {
    field = fields.contains(name) ? fields.at(name).to<Field>() : Field();
  };
  if (visit_own_fields(state, assign)) return;
  torch::serialize::OutputArchive written;
  for (const auto& [name, value] : fields) written.write(name, value);
  torch::serialize::InputArchive archive = reopen(written);
  state.serialize(archive);
}

std::string write_options(const torch::optim::OptimizerOptions& options) {
  torch::serialize::OutputArchive archive;
  try {
    options.serialize(archive);
  } catch (const c10::Error&) {
    return {};
  }
  std::ostringstream bytes;
  archive.save_to(bytes);
  return bytes.str();
}

void read_options(torch::optim::OptimizerOptions& options, const std::string& bytes) {
  if (bytes.empty()) return;
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size());
  options.serialize(archive);
}

}  // namespace fsdp::libtorch::detail
