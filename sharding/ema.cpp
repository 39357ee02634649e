#include <algorithm>

#include "collectives/agreement.h"
#include "runtime/check.h"
#include "sharding/cleanup.h"
#include "sharding/job_handle.h"

namespace fsdp {

Ema::Ema(Job& job, double decay, const std::string& name) : job_(job) {
  set_decay(decay);
  job.handle()->call([&](JobState& state) {
    Engine& engine = state.engine();
    require(!engine.parameters().empty(), "the job has no weights to average. Shard a model first");
    require(
        !state.groups_frozen(),
        "an Ema cannot be made after a step or a load, since a resumed run would lose it. Make it before those, and "
        "call update() from whichever step you like");
    require(!name.empty() && std::ranges::count(engine.averages(), name, &WeightAverage::name) == 0,
            "an Ema cannot be named '{}'. Give each a name of its own", name);
    index_ = engine.averages().size();
    engine.averages().emplace_back(engine, name);
  });
}

void Ema::set_decay(double decay) {
  require(decay >= 0 && decay <= 1, "the decay of an Ema must be from 0 to 1, not {}", decay);
  decay_ = decay;
}

void Ema::update() {
  job_.handle()->call([&](JobState& state) {
    require_agreement(state.engine().host(), "the decay of an Ema", fmt::format("{}", decay_));
    state.engine().averages()[index_].update(static_cast<float>(1 - decay_));
  });
}

UseEma::UseEma(const Ema& ema) : job_(ema.job_) {
  job_.handle()->call([&](JobState& state) {
    Engine& engine = state.engine();
    engine.require_idle("use an average");
    engine.require_own_weights("use another average");
    WeightAverage& average = engine.averages()[ema.index_];
    engine.host().barrier(engine.groups().label("use of the average " + average.name()));
    average.swap();
  });
}

// If an exception has left a pass unfinished, the average stays in use, and the job refuses to train or to save it.
UseEma::~UseEma() {
  ignoring_failure([this] {
    for (WeightAverage& average : JobAccess::state(job_).engine().averages()) {
      if (average.in_use()) average.swap();
    }
  });
}

}  // namespace fsdp
