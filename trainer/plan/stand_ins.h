// Datasets for a dry run, whose batches have the shapes of a real dataset's.
#pragma once

#include "fsdp/objective.h"

namespace fsdp::trainer {

/// Which of the real data's micro-batches the stand-ins are like.
enum class Likeness : uint8_t {
  kLargest,  // For memory.
  kTypical,  // For time.
};

struct StandInSizes {
  int64_t samples;  // The size of the dataset.
  int64_t micro_batch;
  int64_t round_samples;  // What all the ranks together take in one forward pass.
};

/// `real` must outlive the result.
std::shared_ptr<const Dataset> make_stand_ins(const detail::BoundObjective& objective, const Dataset& real,
                                              Likeness likeness, const StandInSizes& sizes);

}  // namespace fsdp::trainer
