#pragma once

#include "trainer/declared_model.h"

namespace fsdp::trainer {

/// Plans a run that is not about to start, perhaps for other machines than the job's. Collective.
Plan preview_run(const JobState& job, DeclaredModel& declared, TrainOptions options, const PlanOptions& machines);

}  // namespace fsdp::trainer
