// What PyTorch's FSDP calls auto wrapping, no_sync, summon_full_params and state dicts. The program checks each of its
// claims, and fails if one is false. Without SHARDED, every rank keeps the whole model, as under DDP.
//
//     cmake -S . -B build && cmake --build build && mpirun -np 2 build/sharding_tour
#include <fsdp/nn.h>

#include <algorithm>
#include <cstdio>
#include <random>

namespace nn = fsdp::nn;
using fsdp::StateOf;

namespace {

constexpr int64_t kWidth = 24, kRows = 8;
constexpr int kMicroBatches = 3;

struct Block : nn::Module {
  nn::Variable forward(const nn::Variable& x) const { return x + down(nn::gelu(up(x))); }

  nn::Handle<nn::Linear> up = add_module<nn::Linear>("up", kWidth, 4 * kWidth);
  nn::Handle<nn::Linear> down = add_module<nn::Linear>("down", 4 * kWidth, kWidth);
};

struct Model : nn::Module {
  nn::Variable forward(nn::Variable x) const {
    for (const auto& block : blocks) x = block(x);
    return head(x);
  }

  std::vector<nn::Handle<Block>> blocks = add_modules<Block>("blocks", 3);
  nn::Handle<nn::Linear> head = add_module<nn::Linear>("head", kWidth, kWidth);
};

void check(bool claim, const char* what) {
  if (!claim) throw std::logic_error(std::string("it is not true that ") + what);
}

bool identical(const fsdp::StateDict& a, const fsdp::StateDict& b) {
  return std::ranges::equal(a, b, [](const auto& x, const auto& y) {
    return x.first == y.first && std::ranges::equal(x.second.bytes(), y.second.bytes());
  });
}

/// Takes one step towards copying the input, with gradient accumulation, and returns the mean loss of all ranks.
double train_step(const nn::Handle<Model>& model, nn::JobContext& context, int step) {
  fsdp::Job& job = context.job();
  std::mt19937 random(step * job.size() + job.rank());
  const auto micro_batch = [&] {
    std::vector<float> values(kRows * kWidth);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
    const nn::Variable x(context, values, {kRows, kWidth});
    const nn::Variable loss = nn::squared_error_sum(model(x), x) * (1.0F / (kMicroBatches * kRows * kWidth));
    loss.backward();
    return loss.item();
  };

  double loss = 0;
  {
    const fsdp::NoSync quiet(job);  // These passes keep their gradients on each rank.
    for (int i = 1; i < kMicroBatches; ++i) loss += micro_batch();
  }
  loss += micro_batch();  // This one reduces the total.
  job.step(/*max_norm=*/1);
  job.zero_grad();
  return job.all_reduce(loss) / job.size();
}

void tour() {
  fsdp_options options{};
#ifndef SHARDED
  options.shard_size = 1;
#endif
  fsdp::Job job(options);  // It starts MPI if mpirun has started this program.
  nn::JobContext context(job);
  const auto model = nn::make<Model>();

  // Each block becomes a unit, and the root takes the rest.
  nn::auto_wrap(model, context, nn::by_type<Block>());
  check(job.shard_metadata().shards.size() == 4, "there are four units");
  job.add_optimizer(fsdp::AdamW{.lr = 1e-2});

  // Whole weights can be read and edited. Each rank keeps the edits to its own shard.
  std::vector<float> halved;
  {
    const nn::FullParams full = nn::summon_full_params(model->head);
    full[model->head->weight].assign(full[model->head->weight] * 0.5F);
    halved = full["head.weight"].to_vector();
  }
  check(std::ranges::equal(job.full_state_dict().at("head.weight").values(), halved), "the edit has been kept");

  for (int step = 1; step <= 10; ++step) {
    const double loss = train_step(model, context, step);
    if (job.rank() == 0) std::printf("step %d loss %.6f\n", step, loss);
  }

  // A full state dict has whole arrays, which suit any number of ranks. A sharded one needs no communication.
  const fsdp::StateDict weights = job.full_state_dict(StateOf::kModel, fsdp::GatherTo::kRankZero);
  const fsdp::StateDict moments = job.full_state_dict(StateOf::kOptimizer, fsdp::GatherTo::kRankZero);
  const fsdp::StateDict own_weights = job.sharded_state_dict(StateOf::kModel);
  const fsdp::StateDict own_moments = job.sharded_state_dict(StateOf::kOptimizer);
  check(moments.contains("blocks.0.up.weight/exp_avg") == (job.rank() == 0), "only rank 0 has the whole moments");
  train_step(model, context, 11);
  const fsdp::StateDict expected = job.full_state_dict();

  // Either kind takes the run back to step 10.
  job.load_state_dict(own_weights, StateOf::kModel);
  job.load_state_dict(own_moments, StateOf::kOptimizer);
  check(!identical(job.full_state_dict(), expected), "loading has changed the weights");
  train_step(model, context, 11);
  check(identical(job.full_state_dict(), expected), "sharded state dicts repeat a step bit for bit");

  job.scatter_state_dict(weights, StateOf::kModel);
  job.scatter_state_dict(moments, StateOf::kOptimizer);
  train_step(model, context, 11);
  check(identical(job.full_state_dict(), expected), "rank 0's full state dicts repeat a step bit for bit");
}

}  // namespace

int main() {
  try {
    tour();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
