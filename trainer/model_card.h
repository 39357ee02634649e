// What an export says of where it comes from: its base model, that model's licence, and the settings of its run.
#pragma once

#include "trainer/declared_model.h"

namespace fsdp::trainer {

/// Adds to the state's files those that the base model passes on, a model card, and a record of the state's settings.
/// None of it depends on the time, or names a folder of this machine.
void add_provenance(RunState& state, const DeclaredModel& declared, const TrainOptions& options, const Logger& log);

/// Returns the files with a record that says which step the weights are of.
ModelFiles at_step(ModelFiles files, int64_t step);

}  // namespace fsdp::trainer
