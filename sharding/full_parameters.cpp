#include "sharding/full_parameters.h"

#include "runtime/check.h"
#include "sharding/cleanup.h"
#include "sharding/flat_parameter.h"

namespace fsdp {

FullParameters::FullParameters(Engine& engine, std::vector<UnitId> units, Edits edits)
    : engine_(engine), units_(std::move(units)), edits_(edits) {
  engine.require_idle("summon parameters");
  for (const UnitId unit : units_) {
    if (edits == Edits::kKeep) engine.widen(engine.at(unit).flat_parameters);
  }
  engine.switch_shared_shards(Engine::Shards::kWritten);  // Now, so that the destructor need not.
  try {
    for (const UnitId unit : units_) {
      for (FlatParameter* flat : engine.at(unit).flat_parameters) {
        const Tensor& full = summoned_.emplace_back(Summoned{flat, flat->summon()}).full;
        for (int index = 0; index < flat->layout().members(); ++index) {
          const ParameterSpec& spec = flat->member(index).spec;
          const Tensor& view = tensors_[spec.name] = flat->view(full, index);
          for (const std::string& alias : spec.aliases) tensors_[alias] = view;
          if (!flat->fixed()) editable_.push_back(view);
        }
      }
    }
  } catch (...) {
    release();
    throw;
  }
  mark(TrainingState::kSummoned);
}

FullParameters::~FullParameters() {
  mark(TrainingState::kIdle);
  if (edits_ == Edits::kKeep && std::uncaught_exceptions() == exceptions_at_birth_) {
    const auto write_back = [&] {
      for (Summoned& each : summoned_) {
        if (!each.flat->fixed()) each.written_back = each.flat->write_back(each.full);
      }
    };
    ignoring_failure([&] { engine_.update_shards(write_back); });
  }
  release();
}

const Tensor& FullParameters::operator[](const std::string& name) const {
  const auto found = tensors_.find(name);
  require(found != tensors_.end(), "no parameter named '{}' was summoned", name);
  return found->second;
}

void FullParameters::mark(TrainingState state) noexcept {
  engine_.summoned_ = state == TrainingState::kSummoned;
  for (const UnitId unit : units_) engine_.known(unit).state = state;
}

void FullParameters::release() noexcept {
  for (const Summoned& each : summoned_) {
    Block block = each.full.storage().unbind();
    block.fence(each.written_back);
    ignoring_failure([&] { block.fence(engine_.compute_.record()); });
  }
}

}  // namespace fsdp
