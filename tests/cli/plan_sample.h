#pragma once

#include "tests/cli/command.h"

namespace fsdp::test {

/// Adds llama/config.json, records.jsonl and the images in digits/, and compares plans with the runs that follow them.
class PlanTest : public CommandTest {
 protected:
  PlanTest();

  nlohmann::json plan(int ranks, const std::string& arguments) const;
  /// Of a run that it starts. `prefix` is as for fsdp().
  int64_t measure_peak(int ranks, const std::string& arguments, const std::string& prefix = "") const;

  /// For `count` seeded settings, which take each model and each offload in turn.
  void expect_true_plans(const std::string& device, const std::string& prefix, int first, int count) const;
};

}  // namespace fsdp::test
