// With --resume, an option that is not given stays as it was.
#pragma once

#include "fsdp/models.h"
#include "trainer/commands/options.h"
#include "trainer/run_record.h"
#include "trainer/run_state.h"

namespace fsdp::trainer {

/// Completes the options of a job with so many `ranks` from the record in --out, if there is one.
TrainOptions resume_from_record(const TrainOptions& options, int ranks);

/// Completes them from the values in a checkpoint, for a folder that has no record.
TrainOptions resume_from_checkpoint(const TrainOptions& options, const RunState& saved);

/// What the record is to hold of this job. Its paths are absolute, so that the run resumes from any working folder.
Recipe make_recipe(const TrainOptions& options, const models::ModelSource& source, const RunState& state, int ranks);

}  // namespace fsdp::trainer
