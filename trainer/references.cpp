#include "trainer/references.h"

#include <algorithm>
#include <cstring>

#include "data/token_cache.h"
#include "fsdp/core/format.h"
#include "fsdp/nn/modes.h"
#include "nn/module_access.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "trainer/loop.h"

namespace fsdp::trainer {
namespace {

constexpr int64_t kScoresPerPair = 2;

Shape shape_of_scores(const Batch& batch) {
  return {std::ssize(batch.documents.lengths()) / kScoresPerPair, kScoresPerPair};
}

std::string hash_of_pairs(const Dataset& data) {
  const auto* pairs = dynamic_cast<const PreferenceDataset*>(&data);
  require(pairs != nullptr, "DPO needs pairs of a chosen and a rejected answer. Give it a PreferenceDataset");
  uint64_t hash = 0;
  for (int64_t sample = 0; sample < data.size(); ++sample) {
    const Sequence both = pairs->read(sample);
    for (const auto* tokens : {&both.inputs, &both.targets})
      hash = derive_key(hash, checksum(std::as_bytes(std::span(*tokens))));
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace

bool stores_references(const Task& task) {
  return task.objective.score && std::ranges::any_of(task.model().parameters(), [](const nn::Parameter& each) {
           return nn::ModuleAccess::is_of_adapter(each) ? nn::ModuleAccess::spec(each).pretrained.has_value()
                                                        : each.trainable();
         });
}

void refer_to_base(detail::BoundObjective& objective) {
  if (!objective.score) return;
  objective.reference = [score = objective.score](const Dataset& /*data*/, const Samples& /*samples*/,
                                                  const Batch& batch) {
    const nn::NoGrad no_grad(batch.inputs.context());
    const nn::WithoutAdapters base(batch.inputs.context());
    return score(batch);
  };
}

void refer_to_stand_ins(detail::BoundObjective& objective) {
  objective.reference = [](const Dataset& /*data*/, const Samples& /*samples*/, const Batch& batch) {
    return nn::zeros(batch.inputs.context(), shape_of_scores(batch));
  };
}

StoredReferences::StoredReferences(Task& task, const Saved& saved) : task_(task) {
  for (const auto& data : {task.training, task.validation}) {
    if (!data) continue;
    Table& table = tables_.emplace_back(Table{data.get(), hash_of_pairs(*data)});
    const auto bytes = saved.find(table.key);
    if (bytes == saved.end() || bytes->second.size() != data->size() * kScoresPerPair * sizeof(float)) continue;
    table.scores.resize(data->size() * kScoresPerPair);
    std::memcpy(table.scores.data(), bytes->second.data(), bytes->second.size());
  }
  task.objective.reference = std::bind_front(&StoredReferences::look_up, this);
}

bool StoredReferences::complete() const {
  return std::ranges::none_of(tables_, [](const Table& table) { return table.scores.empty(); });
}

void StoredReferences::compute(nn::JobContext& context, int64_t micro_batch) {
  const JobState& job = JobAccess::state(context.job());
  for (Table& table : tables_) {
    if (!table.scores.empty()) continue;
    const Dataset& data = *table.data;
    job.log().info(
        fmt::format("scoring {} with the starting weights, which are the reference", counted(data.size(), "pair")));
    table.scores.resize(data.size() * kScoresPerPair);
    data::Progress progress;
    const auto keep_scores = [&](const Samples& samples, const Batch& batch) {
      const std::vector<float> scores = task_.objective.score(batch).to_vector();
      for (size_t i = 0; i < scores.size(); ++i) {
        table.scores[samples.indices[i / kScoresPerPair] * kScoresPerPair + i % kScoresPerPair] = scores[i];
      }
      if (progress.is_due())
        job.log().info(fmt::format("scored {} of {}", samples.position + samples.size(), data.size()));
    };
    for_each_batch(context, task_.objective, data, task_.micro_batch_to_validate(data, micro_batch), keep_scores);
    // The other ranks add zeros, which changes no bit.
    nn::engine_of(context)
        .host()
        .all_reduce(Tensor::borrow(table.scores), Reduction::kSum, "the reference's scores")
        .wait();
  }
}

StoredReferences::Saved StoredReferences::to_save() const {
  Saved saved;
  for (const auto& [data, key, scores] : tables_) {
    saved[key].assign(reinterpret_cast<const char*>(scores.data()), scores.size() * sizeof(float));
  }
  return saved;
}

nn::Variable StoredReferences::look_up(const Dataset& data, const Samples& samples, const Batch& batch) const {
  const auto table = std::ranges::find(tables_, &data, &Table::data);
  require(table != tables_.end() && !table->scores.empty(),
          "the starting weights have not scored this data, so it has no reference. Give it to the trainer as its "
          "validation data");
  // A batch whose samples were damaged is empty.
  const Shape shape = shape_of_scores(batch);
  std::vector<float> scores;
  for (const int64_t sample : std::span(samples.indices).first(shape[0])) {
    std::copy_n(&table->scores[sample * kScoresPerPair], kScoresPerPair, std::back_inserter(scores));
  }
  return {batch.inputs.context(), scores, shape};
}

}  // namespace fsdp::trainer
