#include "sharding/weight_average.h"

#include <algorithm>

#include "runtime/check.h"
#include "sharding/flat_parameter.h"
#include "sharding/slots.h"

namespace fsdp {

WeightAverage::WeightAverage(Engine& engine, std::string name) : engine_(engine), name_(std::move(name)) {
  engine.widen(engine.flat_parameters_by_need());
  for (const auto& flat : engine.flat_parameters()) {
    const int64_t numel = flat->layout().shard_numel();
    arrays_.push_back(flat->fixed() ? ShardArray()
                                    : engine.offloader().allocate(numel, DType::kFloat32, Use::kOptimizer));
  }
}

/// Calls `kernels(on, average, weights, scratch)` for all of this rank's elements, a few MiB at a time.
template <class Kernels>
void WeightAverage::for_each_chunk(bool writes_weights, const Kernels& kernels) {
  const Executor on = engine_.offloader().updater();
  int64_t limit = 1;
  for (const ShardArray& array : arrays_) limit = std::max(limit, std::min(array.numel(), kStatePieceNumel));
  const Tensor scratch =
      Tensor::empty(on.backend.device().pool(Use::kActivations), on.stream, {limit}, DType::kFloat32);
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (!arrays_[i].defined()) continue;
    engine_.offloader().for_each_chunk(
        {{arrays_[i], Access::kUpdate},
         {engine_.flat_parameters()[i]->shard(), writes_weights ? Access::kUpdate : Access::kRead}},
        [&](int64_t /*first*/, std::span<const Tensor> chunks) {
          for (int64_t done = 0; done < chunks[0].numel(); done += limit) {
            const int64_t numel = std::min(limit, chunks[0].numel() - done);
            kernels(on, chunks[0].slice(done, numel), chunks[1].slice(done, numel), scratch.slice(0, numel));
          }
        });
  }
}

void WeightAverage::update(float rate) {
  engine_.require_idle("update an average");
  engine_.require_own_weights("update an average");
  for_each_chunk(false, [&](Executor on, const Tensor& average, const Tensor& weights, const Tensor& gap) {
    if (updates_ == 0) return kernels::copy(on, average, weights);
    // A decay near 1 has few exact digits in fp32, so scaling the average by it would bias the result.
    kernels::copy(on, gap, weights);
    kernels::scale(on, {gap, kernels::Write::kAdd}, average, -1);
    kernels::scale(on, {average, kernels::Write::kAdd}, gap, rate);
  });
  ++updates_;
}

void WeightAverage::swap() {
  engine_.update_shards([&] {
    if (updates_ == 0) return;
    for_each_chunk(true, [](Executor on, const Tensor& average, const Tensor& weights, const Tensor& scratch) {
      kernels::copy(on, scratch, weights);
      kernels::copy(on, weights, average);
      kernels::copy(on, average, scratch);
    });
  });
  in_use_ = !in_use_;
}

std::vector<Slot> WeightAverage::slots() {
  std::vector<Slot> all{
      {.names = {name_ + "/updates"},
       .dtype = DType::kInt64,
       .read = [this](int64_t /*first*/, const Tensor& to) { to.values<int64_t>()[0] = updates_; },
       .write = [this](int64_t /*first*/, const Tensor& from) { updates_ = from.values<int64_t>()[0]; }}};
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (!arrays_[i].defined()) continue;
    const FlatParameter& flat = *engine_.flat_parameters()[i];
    for (int member = 0; member < flat.layout().members(); ++member) {
      Slot& slot = all.emplace_back(make_slot(engine_, flat.member(member).id, arrays_[i]));
      for (std::string& name : slot.names) name.insert(0, name_ + "/weights/");
    }
  }
  return all;
}

}  // namespace fsdp
