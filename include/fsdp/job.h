// What C++ programs use of fsdp.h, with exceptions. fsdp.h has the details of each call.
#pragma once

#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fsdp/core/dtype.h"
#include "fsdp/core/error.h"
#include "fsdp/core/update_rules.h"
#include "fsdp/fsdp.h"

namespace fsdp {

/// The ranks that a dry run stands for. See fsdp_create_dry.
struct DryRun {
  int32_t ranks = 1;
  int32_t hosts = 1;
};

/// Making it and ending it are collective, as is every call but those that are const. It must end before MPI_Finalize.
/// If an exception ends it, the other ranks fail too instead of waiting. Its end lets a save finish, but can only log a
/// failure, so call wait_for_save() first.
class Job {
 public:
  /// Chooses parameters for a group. An empty one takes all that have no group yet.
  using Filter = std::function<bool(const fsdp_parameter&)>;

  struct Saved {
    int64_t step;
    std::string extra;
  };

  /// It fills in the size of `options`.
  explicit Job(MPI_Comm ranks, fsdp_options options = {}) {
    options.size = sizeof options;
    fsdp_job* created = nullptr;
    const fsdp_status status = fsdp_create(ranks, &options, &created);
    job_.reset(created);
    check(status);
  }
  explicit Job(DryRun run, fsdp_options options = {}) {
    options.size = sizeof options;
    fsdp_job* created = nullptr;
    const fsdp_status status = fsdp_create_dry(run.ranks, run.hosts, &options, &created);
    job_.reset(created);
    check(status);
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() {
    if (std::uncaught_exceptions() > exceptions_at_birth_) fsdp_abort(handle(), nullptr);
  }

  void add_optimizer(const AdamW& rule, const Filter& filter = {}) {
    add_group(filter, [&](const int32_t* parameters, int32_t count) {
      return fsdp_add_adamw(handle(), parameters, count, rule.lr, rule.beta1, rule.beta2, rule.epsilon,
                            rule.weight_decay);
    });
  }
  void add_optimizer(const Sgd& rule, const Filter& filter = {}) {
    add_group(filter, [&](const int32_t* parameters, int32_t count) {
      return fsdp_add_sgd(handle(), parameters, count, rule.lr, rule.momentum, rule.weight_decay);
    });
  }
  void set_lr(double lr, int32_t group = -1) { check(fsdp_set_lr(handle(), group, lr)); }

  /// Both return the gradients' norm before clipping, and so wait for the device.
  float step(float max_norm = 0, float loss_scale = 1) { return with_norm(fsdp_step, max_norm, loss_scale); }
  float clip_grad_norm(float max_norm, float loss_scale = 1) {
    return with_norm(fsdp_clip_grad_norm, max_norm, loss_scale);
  }
  void zero_grad() { check(fsdp_zero_grad(handle())); }

  void save(const std::filesystem::path& folder, int64_t step, int64_t keep = 0, std::string_view extra = {}) {
    check(fsdp_save(handle(), folder.c_str(), step, keep, extra.data(), extra.size()));
  }
  void wait_for_save() { check(fsdp_wait_for_save(handle())); }
  /// Nothing, if the folder has never had a checkpoint.
  std::optional<Saved> load(const std::filesystem::path& folder) {
    int64_t step = 0;
    const void* extra = nullptr;
    size_t bytes = 0;
    check(fsdp_load(handle(), folder.c_str(), &step, &extra, &bytes));
    if (step < 0) return std::nullopt;
    return Saved{step, {static_cast<const char*>(extra), bytes}};
  }

  void export_weights(const std::filesystem::path& folder, DType dtype = DType::kFloat32) {
    check(fsdp_export(handle(), folder.c_str(), static_cast<int32_t>(dtype)));
  }
  void import_weights(const std::filesystem::path& path) { check(fsdp_import(handle(), path.c_str())); }

  int64_t peak_bytes() const {
    int64_t bytes = 0;
    check(fsdp_get_peak_bytes(handle(), &bytes));
    return bytes;
  }

  fsdp_usage usage() const {
    fsdp_usage usage{};
    usage.size = sizeof usage;
    check(fsdp_get_usage(handle(), &usage));
    return usage;
  }

  /// For the rest of fsdp.h, as in job.check(fsdp_reduce(job.handle(), unit)).
  fsdp_job* handle() const { return job_.get(); }
  void check(fsdp_status status) const {
    if (status == FSDP_OUT_OF_MEMORY) throw OutOfMemory(fsdp_error(handle()));
    if (status == FSDP_PEER_ERROR) throw PeerError(fsdp_error(handle()));
    if (status != FSDP_OK) throw Error(fsdp_error(handle()));
  }

  /// Keeps something that uses the job, and lets go of it just before the job ends.
  void keep(std::shared_ptr<void> dependent) { dependents_.push_back(std::move(dependent)); }

 private:
  template <class Add>
  void add_group(const Filter& filter, const Add& add) {
    if (!filter) return check(add(nullptr, 0));
    int32_t count = 0;
    check(fsdp_count_parameters(handle(), &count));
    std::vector<int32_t> chosen(count + 1);  // Never null, which would stand for all.
    int32_t taken = 0;
    for (int32_t id = 0; id < count; ++id) {
      fsdp_parameter parameter{};
      check(fsdp_describe_parameter(handle(), id, &parameter));
      if (filter(parameter)) chosen[taken++] = id;
    }
    check(add(chosen.data(), taken));
  }

  float with_norm(decltype(fsdp_step)* call, float max_norm, float loss_scale) const {
    float norm = 0;
    check(call(handle(), max_norm, loss_scale, &norm));
    return norm;
  }

  std::unique_ptr<fsdp_job, decltype(fsdp_destroy)*> job_{nullptr, fsdp_destroy};
  std::vector<std::shared_ptr<void>> dependents_;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

}  // namespace fsdp
