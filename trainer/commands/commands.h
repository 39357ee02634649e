// Every rank runs the command. Results go to rank 0's standard output, and the log to standard error.
#pragma once

#include "collectives/mpi_job.h"
#include "trainer/commands/options.h"

namespace fsdp::trainer {

void run(const TrainOptions& options, MpiJob& job);
void run(const PlanOptions& options, MpiJob& job);
void run(const EvalOptions& options, MpiJob& job);
void run(const GenerateOptions& options, MpiJob& job);
void run(const ExportCommandOptions& options, MpiJob& job);
void run(const InspectOptions& options, MpiJob& job);
void run(const TokenizeOptions& options, MpiJob& job);
void run(const BenchOptions& options, MpiJob& job);
void run(const SelftestOptions& options, MpiJob& job);

/// Writes to standard output on rank 0.
void print(const MpiJob& job, std::string_view text);

}  // namespace fsdp::trainer
