#include "sharding/engine.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "runtime/check.h"
#include "sharding/cleanup.h"
#include "sharding/gradient_reducer.h"

namespace fsdp {
namespace {

/// Describes every option that decides which collectives are issued, or what they compute.
std::string describe(const EngineOptions& options, Communicator& group) {
  constexpr std::array kPlaces{"none", "host", "disk"};
  return fmt::format("seed {}, {}, prefetch {}, alignment {}, shard size {}, bucket cap {}, offload {}{}{}{}{}",
                     options.seed, options.gradients == EngineOptions::Combine::kSum ? "sum" : "mean",
                     group.stream().asynchronous() ? options.prefetch : 0, options.alignment,
                     options.shard_size == 0 ? group.size() : options.shard_size, options.bucket_cap_bytes,
                     kPlaces.at(static_cast<size_t>(options.offload.to)),
                     options.shared_shards ? ", shared shards" : "", options.matrices_first ? ", matrices first" : "",
                     options.vectors_apart ? ", vectors apart" : "",
                     options.accumulate_in_place ? "" : ", no accumulation in place");
}

EngineOptions checked(EngineOptions options) {
  require(options.prefetch >= 0 && options.alignment >= 1,
          "the engine needs a prefetch of 0 or more and an alignment of 1 or more, not {} and {}", options.prefetch,
          options.alignment);
  require(options.bucket_cap_bytes >= 0, "the bucket cap is 0 or more bytes, not {}", options.bucket_cap_bytes);
  return options;
}

}  // namespace

Lease::~Lease() {
  if (engine_ != nullptr) engine_->end_lease(*this);
}

Engine::Engine(Backend& backend, Communicator& group, const EngineOptions& options)
    : backend_(backend),
      compute_(backend.device().compute()),
      options_(checked(options)),
      groups_(group, options.shard_size, describe(options, group), backend.device().timeline()),
      offloader_(std::make_unique<Offloader>(backend, options.offload)),
      background_(groups_.gather->stream().asynchronous()),
      reducer_(std::make_unique<GradientReducer>(
          FlatParameter::Environment{backend, groups_, *offloader_, options.alignment, options.seed},
          background_ ? options.prefetch : 0, options.bucket_cap_bytes, options.accumulate_in_place)) {}

Engine::~Engine() {
  // Tensors that outlive the engine must find their parameters gone, not freed.
  for (Unit& unit : units_) release(unit);
  zero_grad();
  for (Communicator* each : {groups_.gather.get(), groups_.reduce.get(), groups_.replicas.get()}) {
    if (each != nullptr) ignoring_failure([each] { each->stream().synchronize(); });
  }
  ignoring_failure([&] { compute_.synchronize(); });
}

Lease Engine::acquire(UnitId unit, Phase phase) {
  Unit& wanted = at(unit);
  require(!summoned_, "cannot run {} while parameters are summoned. End that scope first", wanted.label);
  if (std::exchange(failure_noted_, false)) host().note_failure({});  // That exception was handled.

  Timeline& timeline = backend_.device().timeline();
  Span span(timeline, compute_, timeline.recording() ? fmt::format("{} of {}", to_string(phase), wanted.label) : "");
  std::span<const UnitId> window;
  if (!wanted.flat_parameters.empty()) {
    window = order_.enter(unit, phase);
    window =
        window.first(std::min<size_t>(background_ || !offloader_->resident() ? options_.prefetch : 0, window.size()));
    std::erase(prefetched_, unit);
    drop_prefetches(window);
    gather(wanted);
  }
  ++wanted.leases;
  Lease lease(*this, unit, phase, std::move(span));
  if (phase == Phase::kForward) wanted.state = TrainingState::kForward;
  if (phase == Phase::kBackward) wanted.state = TrainingState::kBackwardPre;
  prefetch(window);
  for (FlatParameter* flat : wanted.flat_parameters) flat->await_gather();
  return lease;
}

void Engine::end_lease(const Lease& lease) noexcept {
  Unit& unit = known(lease.unit_);
  if (std::uncaught_exceptions() > lease.exceptions_at_birth_ && !std::exchange(failure_noted_, true)) {
    host().note_failure(groups_.label(fmt::format("in {} of {}", to_string(lease.phase_), unit.label)));
  }
  if (lease.phase_ == Phase::kForward && !unit.flat_parameters.empty()) order_.leave_forward(lease.unit_);
  if (--unit.leases > 0) return;
  for (FlatParameter* flat : unit.flat_parameters) ignoring_failure([flat] { flat->drop_decoded(); });
  if (unit.state == TrainingState::kForward) unit.state = TrainingState::kIdle;
  if (lease.phase_ != Phase::kBackward && !unit.reshard_after_forward) return;
  if (lease.phase_ == Phase::kRecompute) {
    prefetched_.push_back(lease.unit_);  // What was recomputed last, backward needs first.
  } else {
    release(unit);
  }
}

void Engine::switch_shared_shards(Shards use) {
  if (!shared_ || std::exchange(*shared_, use) == use) return;
  groups_.gather->barrier(groups_.label(use == Shards::kRead ? "reading the shards" : "changing the shards"));
}

void Engine::gather(Unit& unit) {
  if (unit.gathered) return;
  switch_shared_shards(Shards::kRead);
  try {
    std::ranges::for_each(unit.flat_parameters, &FlatParameter::start_fetch);
    std::ranges::for_each(unit.flat_parameters, &FlatParameter::start_gather);
  } catch (...) {
    release(unit);
    throw;
  }
  unit.gathered = true;
}

void Engine::release(Unit& unit) noexcept {
  unit.gathered = false;
  for (FlatParameter* flat : unit.flat_parameters) ignoring_failure([flat] { flat->release(); });
}

void Engine::prefetch(std::span<const UnitId> expected) {
  for (const UnitId id : expected) {
    Unit& unit = at(id);
    if (unit.gathered || std::ranges::find(prefetched_, id) != prefetched_.end()) continue;
    prefetched_.push_back(id);
    // A collective on the calling thread would gain nothing by running early, but a read from the disk does.
    if (background_) {
      gather(unit);
    } else {
      std::ranges::for_each(unit.flat_parameters, &FlatParameter::start_fetch);
    }
  }
}

void Engine::drop_prefetches(std::span<const UnitId> except) {
  std::erase_if(prefetched_, [&](UnitId id) {
    const bool drop = std::ranges::find(except, id) == except.end();
    if (drop) release(known(id));
    return drop;
  });
}

void Engine::finish_forward() noexcept {
  order_.finish_pass();
  drop_prefetches();
}

kernels::Output Engine::grad(ParameterId id) {
  const auto [flat, member] = place(id);
  if (sync_ != Sync::kNone) reducer_->bind_in_place(*flat);
  kernels::Output destination = flat->grad(member);
  in_backward_ = true;
  return destination;
}

void Engine::reduce(UnitId unit) {
  Unit& reduced = at(unit);
  in_backward_ = true;
  for (FlatParameter* flat : reduced.flat_parameters) {
    if (!flat->trainable()) continue;
    reduced.state = TrainingState::kBackwardPost;
    if (sync_ == Sync::kNone) {
      flat->deferred = true;
    } else {
      reducer_->reduce(*flat, sync_ == Sync::kAll);
    }
  }
}

void Engine::finish_backward() {
  for (const auto& flat : flat_parameters_) {
    require(flat->deferred || !flat->has_unreduced_grads(),
            "backward ended, but {} has gradients that were not reduced. Reduce it after their last write",
            flat->label());
  }
  finish_forward();
  reducer_->flush();
  reducer_->join();
  end_backward();
  if (sync_ == Sync::kAll) complete_gradients();
}

void Engine::end_backward() {
  in_backward_ = false;
  for (Unit& unit : units_) {
    if (unit.leases == 0 && !summoned_) unit.state = TrainingState::kIdle;
  }
}

void Engine::complete_gradients() {
  const auto incomplete = [](const auto& flat) { return flat->deferred || flat->sum == FlatParameter::Sum::kOfGroup; };
  if (std::ranges::none_of(flat_parameters_, incomplete)) return;
  for (const auto& flat : flat_parameters_) {
    if (incomplete(flat)) reducer_->reduce(*flat, true);
  }
  reducer_->flush();
  reducer_->join();
}

void Engine::zero_grad() {
  reducer_->discard();
  for (const auto& flat : flat_parameters_) flat->zero_grad();
  end_backward();
}

void Engine::drop_grads(std::span<const ParameterId> ids) {
  require_idle("drop gradients");
  std::unordered_map<const FlatParameter*, std::set<int>> dropped;
  for (const ParameterId id : ids) dropped[place(id).flat].insert(place(id).index);
  // A flat parameter that loses all its gradients needs neither a reduction nor a pass over its shard.
  for (const auto& flat : flat_parameters_) {
    if (std::ssize(dropped[flat.get()]) == flat->layout().members()) flat->zero_grad();
  }
  for (const auto& flat : flat_parameters_) {
    if (dropped[flat.get()].empty() || !(flat->has_grad() || flat->deferred)) continue;
    complete_gradients();
    flat->drop_grads(dropped[flat.get()]);
  }
}

void Engine::set_sync(Sync sync) {
  require_idle("change how gradients are synchronised");
  sync_ = sync;
}

void Engine::set_divide_factors(UnitId unit, DivideFactors factors) {
  require_idle("set divide factors");
  require(factors.pre >= 1 && factors.post > 0 && std::isfinite(factors.pre * factors.post),
          "divide factors must be finite, with pre at least 1 and post positive, not {} and {}", factors.pre,
          factors.post);
  for (FlatParameter* flat : at(unit).flat_parameters) flat->factors = factors;
}

void Engine::assert_state(UnitId unit, TrainingState expected) const {
  require(state(unit) == expected, "{} was expected to be {}, but is {}", at(unit).label, to_string(expected),
          to_string(state(unit)));
}

void Engine::all_reduce(const Tensor& values, std::string_view label) {
  for (Communicator* each : {groups_.reduce.get(), groups_.replicas.get()}) {
    if (each == nullptr) continue;
    each->stream().follow(compute_);
    compute_.wait(each->all_reduce(values, Reduction::kSum, groups_.label(label)));
  }
}

bool Engine::any_rank(bool condition) {
  std::array<uint8_t, 1> any{condition};
  host().all_reduce(Tensor::borrow(any), Reduction::kMax, groups_.label("any rank")).wait();
  return any[0] != 0;
}

std::vector<uint8_t> Engine::agree_on_used() {
  std::vector<uint8_t> used;
  used.reserve(places_.size());
  for (const auto& [flat, member] : places_) used.push_back(flat->used(member) ? 1 : 0);
  host().all_reduce(Tensor::borrow(used), Reduction::kMax, groups_.label("used parameters")).wait();
  return used;
}

void Engine::require_idle(std::string_view action) const {
  require(!in_backward_, "cannot {} during backward. Finish it first, or discard it with zero_grad", action);
  require(!summoned_, "cannot {} while parameters are summoned. End that scope first", action);
  const auto leased = std::ranges::find_if(units_, [](const Unit& unit) { return unit.leases > 0; });
  if (leased != units_.end()) fail("cannot {} while {} is leased. End the lease first", action, leased->label);
}

const WeightAverage* Engine::average_in_use() const {
  const auto found = std::ranges::find_if(averages_, &WeightAverage::in_use);
  return found != averages_.end() ? &*found : nullptr;
}

void Engine::require_own_weights(std::string_view action) const {
  if (const WeightAverage* average = average_in_use()) {
    fail("cannot {} while the model has the average '{}' for weights. End the scope of UseEma first", action,
         average->name());
  }
}

void Engine::update_shards(const std::function<void()>& update, Casts casts) {
  require_idle("change parameters");
  finish_forward();
  for (Unit& unit : units_) release(unit);
  Stream& gathers = groups_.gather->stream();
  compute_.follow(gathers);  // A dropped prefetch may still be reading.
  switch_shared_shards(Shards::kWritten);
  update();
  if (casts == Casts::kStale) std::ranges::for_each(flat_parameters_by_need(), &FlatParameter::refresh_cast_shard);
  gathers.follow(compute_);
}

void Engine::widen(std::span<FlatParameter* const> flat_parameters) {
  for (FlatParameter* flat : flat_parameters) {
    if (flat->narrowed() && !flat->fixed()) update_shards([flat] { flat->widen(); }, Casts::kWritten);
  }
}

}  // namespace fsdp
