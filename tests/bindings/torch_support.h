// Small LibTorch models, and their comparison with a twin that is not sharded and sees the whole batch.
#pragma once

#include <torch/nn.h>
#include <torch/optim.h>
#include <torch/serialize.h>

#include "fsdp/torch.h"
#include "tests/bindings/mpi_main.h"

namespace fsdp::test {

using libtorch::Shardable;
using torch::Tensor;

inline constexpr int64_t kFeatures = 5, kHidden = 37;

/// Its layers' sizes are no multiples of anything, and the larger ones span the ranks.
struct MlpImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) { return head(body(stem(x).tanh()).tanh()); }

  torch::nn::Linear stem = register_module("stem", torch::nn::Linear(kFeatures, kHidden));
  Shardable<torch::nn::LinearImpl> body = register_module("body", Shardable<torch::nn::LinearImpl>(kHidden, kHidden));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kHidden, 3));
};

/// Makes two models with the same weights, of which the first is to be sharded.
template <class Impl = MlpImpl>
struct Twins {
  template <class... Args>
  explicit Twins(const Args&... args) : sharded(make(args...)), plain(make(args...)) {}

  template <class... Args>
  static Shardable<Impl> make(const Args&... args) {
    torch::manual_seed(7);
    return Shardable<Impl>(args...);
  }

  Shardable<Impl> sharded, plain;
};

/// Returns a step's batch of all ranks. It uses none of LibTorch's random numbers.
inline Tensor whole_batch(int step, int64_t features = kFeatures) {
  const Tensor positions = torch::arange(4 * size_in() * features, torch::kFloat);
  return (positions.square() * 0.37 + step).sin().view({-1, features});
}

inline Tensor own_part(const Tensor& whole) { return whole.tensor_split(size_in())[rank_in()]; }

template <class Model>
Tensor loss_on(Model& model, const Tensor& x) {
  return (model(x).to(torch::kFloat) - x.narrow(-1, 0, 1)).square().mean();
}

template <class Impl>
void backward_on_both(Twins<Impl>& twins, const Tensor& whole) {
  loss_on(twins.sharded, own_part(whole)).backward();
  loss_on(twins.plain, whole).backward();
}

/// Compares parameters and buffers. The default tolerance allows for fp32 sums in another order over a few steps.
inline testing::AssertionResult same_state(torch::nn::Module& sharded, torch::nn::Module& plain,
                                           double tolerance = 2e-5) {
  const auto whole = libtorch::summon_full_params(sharded, {.writeback = false});
  for (const bool buffers : {false, true}) {
    const auto actual = buffers ? sharded.named_buffers() : sharded.named_parameters();
    for (const auto& each : buffers ? plain.named_buffers() : plain.named_parameters()) {
      if (!each->defined() || actual[each.key()].allclose(*each, tolerance, tolerance)) continue;
      return testing::AssertionFailure() << each.key() << " is off by "
                                         << (actual[each.key()] - *each).abs().max().item();
    }
  }
  return testing::AssertionSuccess();
}

template <class Impl>
testing::AssertionResult same_state(Twins<Impl>& twins, double tolerance = 2e-5) {
  return same_state(*twins.sharded, *twins.plain, tolerance);
}

inline bool same_on_all_ranks(const Tensor& own) {
  const Tensor first = own.detach().clone();
  MPI_Bcast(first.data_ptr(), static_cast<int>(first.nbytes()), MPI_BYTE, 0, MPI_COMM_WORLD);
  return first.equal(own);
}

/// Does as fails_with, for an error that may also be LibTorch's.
inline testing::AssertionResult refused(const std::function<void()>& action,
                                        const std::vector<std::string_view>& parts) {
  const auto translated = [&] {
    try {
      action();
    } catch (const c10::Error& error) {
      throw Error(error.what_without_backtrace());
    }
  };
  return fails_with(translated, parts);
}

inline constexpr fsdp_options kTorchOptions{.timeout_seconds = 60, .threads = 1};

class Torch : public testing::Test {
 protected:
  Torch() { torch::set_num_threads(1); }

  /// Gives both twins the same SGD, once the first is sharded.
  template <class Impl>
  void add_sgd(Twins<Impl>& twins) {
    const auto options = torch::optim::SGDOptions(0.1).momentum(0.9);
    sharded_sgd.emplace(twins.sharded->parameters(), options);
    plain_sgd.emplace(twins.plain->parameters(), options);
  }

  /// Steps both twins as a LibTorch loop does.
  template <class Impl>
  void train(Twins<Impl>& twins, const Tensor& whole) {
    sharded_sgd->zero_grad();
    plain_sgd->zero_grad();
    backward_on_both(twins, whole);
    sharded_sgd->step();
    plain_sgd->step();
  }

  Job job{MPI_COMM_WORLD, kTorchOptions};
  std::optional<libtorch::Optimizer<torch::optim::SGD>> sharded_sgd;
  std::optional<torch::optim::SGD> plain_sgd;
};

}  // namespace fsdp::test
