// What a Job owns and the C interface points to. Every call of either passes through it, so they fail alike.
#pragma once

#include <list>
#include <map>
#include <set>

#include "fsdp/job.h"
#include "sharding/full_parameters.h"
#include "sharding/job_state.h"

struct fsdp_job {  // NOLINT(readability-identifier-naming)
  explicit fsdp_job(fsdp::Job& its_owner) : owner(its_owner) {}

  /// Runs `body`, and records its exception or its success as the result of the last call.
  template <class Body>
  fsdp_status attempt(const Body& body) noexcept {
    try {
      body();
      failure = nullptr;
    } catch (...) {
      failure = std::current_exception();
    }
    return status();
  }

  /// Runs `body` on the state as one call on the job, unless the job is over, and throws what the caller is to see.
  template <class Body>
  auto call(const Body& body) {
    using Result = decltype(body(*state));
    if constexpr (std::is_void_v<Result>) {
      run(std::cref(body));
    } else {
      std::optional<Result> result;
      run([&](fsdp::JobState& job) { result.emplace(body(job)); });
      return Result(*std::move(result));
    }
  }

  /// Calls a member of the hooks that still live. A call from inside a callback skips them, and is then refused.
  template <class Hook, class... Arguments>
  void notify(Hook hook, Arguments&... arguments) {
    for (const std::weak_ptr<fsdp::JobHooks>& each : std::vector(hooks)) {
      if (const auto live = each.lock(); live && !busy) ((*live).*hook)(arguments...);
    }
  }
  void notify_of_step() {
    notify(&fsdp::JobHooks::before_using_gradients);
    notify(&fsdp::JobHooks::before_step);
  }

  /// These describe the last call. The message lives until the next one.
  fsdp_status status() const noexcept;
  const char* message() const noexcept;

  /// Whether any rank has given up.
  bool is_over() const noexcept;

  /// Runs `steps`, which call join() and open(), or open_dry(). If they fail, the other ranks hear of it at once.
  fsdp_status start(const std::function<void()>& steps) noexcept;
  /// The ranks join before their options are read, so that all hear of it if one has options that are refused.
  void join(MPI_Comm communicator);
  void open(const fsdp_options& options);
  void open_dry(fsdp::DryRun run, const fsdp_options& options);

  /// See fsdp_abort and fsdp_destroy. If end() leaves `ended` false, the job must not be freed.
  void abort(const char* reason) noexcept;
  fsdp_status end() noexcept;

  fsdp::Job& owner;
  fsdp::Logger log;
  std::optional<fsdp::MpiJob> ranks;      // It is absent unless the job concludes with other processes by itself.
  std::unique_ptr<fsdp::JobState> state;  // It is null if the job could not start.
  std::vector<std::weak_ptr<fsdp::JobHooks>> hooks;
  std::exception_ptr failure;
  bool drops_information = false;  // The job was given no log, and shows only warnings and errors.
  bool busy = false;
  bool ended = false;

  // The C interface keeps these for its caller.
  std::map<fsdp::UnitId, std::vector<fsdp::Lease>> leases;
  std::optional<fsdp::FullParameters> summoned;
  std::set<fsdp::UnitId> units_that_heed_add;
  std::list<fsdp::Shape> buffer_shapes;
  std::string loaded_extra;
  fsdp::Norm norm = fsdp::Norm::kTwo;

 private:
  void run(const std::function<void(fsdp::JobState&)>& body);
  void finish();
};

namespace fsdp {

/// The result points into `spec`.
fsdp_parameter describe_for_c(const ParameterSpec& spec);

}  // namespace fsdp
