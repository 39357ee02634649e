// Making and ending jobs, and asking them about themselves.
#include <new>

#include "bindings/calls.h"
#include "runtime/check.h"

using namespace fsdp;
using namespace fsdp::bindings;

namespace {

constexpr size_t kFirstOptionsSize = offsetof(fsdp_options, reserved) + sizeof(int32_t);

fsdp_options read_options(const fsdp_options* given) {
  return given != nullptr ? read_sized(given, kFirstOptionsSize, "fsdp_options") : fsdp_options();
}

/// The Job is on the heap until fsdp_destroy, which finds it through its handle.
template <class Steps>
fsdp_status create(fsdp_job** job, const Steps& steps) {
  if (job == nullptr) return FSDP_ERROR;
  *job = nullptr;
  try {
    *job = (new Job(JobAccess::make(nullptr)))->handle();
  } catch (const std::bad_alloc&) {
    return FSDP_OUT_OF_MEMORY;
  }
  return (*job)->start(std::cref(steps));
}

}  // namespace

const char* fsdp_version() { return FSDP_VERSION; }

fsdp_status fsdp_create(MPI_Comm ranks, const fsdp_options* options, fsdp_job** job) {
  return create(job, [&] {
    (*job)->join(ranks);
    (*job)->open(read_options(options));
  });
}

fsdp_status fsdp_create_dry(int32_t ranks, int32_t hosts, const fsdp_options* options, fsdp_job** job) {
  return create(job, [&] { (*job)->open_dry({ranks, hosts}, read_options(options)); });
}

fsdp_status fsdp_destroy(fsdp_job* job) {
  if (job == nullptr) return FSDP_OK;
  const fsdp_status status = job->end();
  if (job->ended) delete &job->owner;
  return status;
}

fsdp_status fsdp_abort(fsdp_job* job, const char* reason) {
  if (job == nullptr || !job->state) return FSDP_ERROR;
  job->abort(reason);
  return FSDP_OK;
}

const char* fsdp_error(const fsdp_job* job) {
  return job == nullptr ? "the job is null. Pass the one that fsdp_create made" : job->message();
}

fsdp_status fsdp_get_device(fsdp_job* job, DLDevice* device) {
  return call(
      job, [&](JobState& state) { dereference(device, "device") = to_dlpack(state.device(), state.device().space()); });
}

fsdp_status fsdp_get_peak_bytes(fsdp_job* job, int64_t* bytes) {
  return forward(job, [&](Job& owner) { dereference(bytes, "bytes") = owner.peak_bytes(); });
}

fsdp_status fsdp_get_usage(fsdp_job* job, fsdp_usage* usage) {
  return forward(job, [&](Job& owner) {
    const size_t size = dereference(usage, "usage").size;
    require(size >= sizeof *usage, "the size in fsdp_usage is {}. Set it to sizeof(fsdp_usage)", size);
    *usage = owner.usage();
    usage->size = size;
  });
}
