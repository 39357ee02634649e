// The ways in which a C function reaches its job. All turn an exception into a status and a message.
#pragma once

#include "bindings/arguments.h"
#include "sharding/job_handle.h"

namespace fsdp::bindings {

/// A null array stands for all parameters.
inline std::vector<ParameterId> to_parameters(const Engine& engine, const int32_t* numbers, int32_t count) {
  std::vector<ParameterId> ids;
  for (const int32_t number : to_span(numbers, count, "the array of parameters")) ids.push_back(ParameterId{number});
  return numbers != nullptr ? ids : engine.parameters();
}

/// For a function that converts its arguments and calls a member of Job.
template <class Body>
fsdp_status forward(fsdp_job* job, const Body& body) noexcept {
  if (job == nullptr || !job->state) return FSDP_ERROR;
  const fsdp_status status = job->attempt([&] { body(job->owner); });
  return status == FSDP_ERROR && job->is_over() ? FSDP_JOB_FAILED : status;
}

/// For a function that Job lacks, and that works on the job's state.
template <class Body>
fsdp_status call(fsdp_job* job, const Body& body) noexcept {
  return forward(job, [&](Job& /*owner*/) { job->call(body); });
}

/// Likewise, for a function that the job's hooks must hear of `before` it runs.
template <class Body>
fsdp_status call_after(void (JobHooks::*before)(), fsdp_job* job, const Body& body) noexcept {
  return forward(job, [&](Job& /*owner*/) {
    job->notify(before);
    job->call(body);
  });
}

/// Likewise, for a function that takes a step.
template <class Body>
fsdp_status call_step(fsdp_job* job, const Body& body) noexcept {
  return forward(job, [&](Job& /*owner*/) {
    job->notify_of_step();
    job->call(body);
  });
}

}  // namespace fsdp::bindings
