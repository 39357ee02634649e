// Trains a sharded model beside a copy that knows no engine, and compares every loss, gradient, norm and weight.
#pragma once

#include <limits>
#include <set>

#include "fsdp/nn/layers.h"
#include "fsdp/nn/recompute.h"
#include "nn/autograd.h"
#include "tests/support/jobs.h"

namespace fsdp::test {

inline constexpr DType kFp32 = DType::kFloat32;
inline constexpr DType kFp16 = DType::kFloat16;
inline constexpr DType kBf16 = DType::kBFloat16;

/// One rank's share of one micro-batch. No two have the same data.
struct Batch {
  nn::Variable floats(const Shape& shape, uint64_t salt = 0) const;
  nn::Variable ids(const Shape& shape, int32_t bound, uint64_t salt = 0) const;

  nn::Context& context;
  int rank = 0;
  int step = 0;
  int micro_batch = 0;
  DType dtype = DType::kFloat32;
};

struct Model {
  std::shared_ptr<nn::Module> root;
  /// Makes the units inside the root. The reference goes without.
  std::function<void(nn::JobContext&, const nn::ShardOptions&)> shard_inside;
  std::function<nn::Variable(const Batch&)> loss;
};

/// The sum of a root's outputs, for inputs of this shape.
template <class M>
std::function<nn::Variable(const Batch&)> sum_of_outputs(const nn::Handle<M>& root, const Shape& input) {
  return [root, input](const Batch& batch) { return nn::sum(root(batch.floats(input))); };
}

struct Training {
  int steps = 3;
  int micro_batches = 1;
  Sync sync = Sync::kAll;  // Of all micro-batches but the last.
  UpdateRule rule = Sgd{.lr = 0.1};
  std::optional<Muon> muon;  // If it is set, it takes the hidden matrices from the rule.
  float clip = std::numeric_limits<float>::infinity();
  Norm norm = Norm::kTwo;
  float loss_scale = 1;
  fsdp_options job{};
  int64_t disk_chunk_numel = 0;  // If it is set, even a small model passes through the disk in several chunks.
  nn::ShardOptions shard;
  std::optional<DType> autocast;
  DType inputs = DType::kFloat32;
  bool evaluating = false;
  std::set<std::string> dropped;  // Their gradients are dropped before each step.
  /// Called after each forward, backward and update.
  std::function<void(nn::JobContext&, const Model&)> observe;
};

inline constexpr Precision kMixed{DType::kFloat16, DType::kFloat16};

/// Returns the last weights. Collective.
State train_beside_reference(const Rank& rank, const std::function<Model()>& build, const Training& training);

/// Calls `body` on every rank, and returns what each threw.
std::vector<std::string> failures(int ranks, const std::function<void(const Rank&)>& body, bool background = true);
void expect_in_each(const std::vector<std::string>& messages, const std::vector<std::string_view>& parts);

/// Calls `body(flags...)` for each setting of `count` flags.
void for_all_flags(int count, const std::function<void(const std::vector<bool>&)>& body);

inline nn::Handle<nn::Linear> dense(int64_t inputs, int64_t outputs, bool bias = true) {
  return nn::make<nn::Linear>(inputs, outputs, nn::LinearOptions{.bias = bias});
}

template <class... Ms>
nn::Handle<nn::Sequential> chain(const nn::Handle<Ms>&... stages) {
  return nn::make<nn::Sequential>(stages...);
}

std::vector<float> read_floats(Backend& backend, const Tensor& tensor);

}  // namespace fsdp::test
