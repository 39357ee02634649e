#include "sharding/clip.h"

#include <cmath>

#include "kernels/sums/exact_sum.h"
#include "runtime/check.h"
#include "sharding/flat_parameter.h"

namespace fsdp {

static_assert(static_cast<kernels::Norm>(Norm::kOne) == kernels::Norm::kOne &&
              static_cast<kernels::Norm>(Norm::kMax) == kernels::Norm::kMax);

Clipping measure_gradients(Engine& engine, float max_norm, Norm kind, float loss_scale, const ParameterFilter& only) {
  require(max_norm > 0, "cannot clip gradients to a norm of {}. Give a positive one, or infinity", max_norm);
  require(loss_scale > 0 && std::isfinite(loss_scale), "a loss scale must be positive and finite, not {}", loss_scale);
  engine.require_idle("measure gradients");
  engine.complete_gradients();
  const auto measured = static_cast<kernels::Norm>(kind);
  const Executor on = engine.offloader().updater();
  const auto scratch = [&](const Shape& shape, DType dtype) {
    return Tensor::empty(on.backend.device().pool(Use::kActivations), on.stream, shape, dtype);
  };

  const Tensor total = scratch({kernels::ExactSum::kWords}, DType::kInt64);
  kernels::zero(on, total);
  // The shards are read in the order of backward, since offloaded gradients arrive in it.
  const std::vector<FlatParameter*> flat_parameters = engine.flat_parameters_by_need();
  std::for_each(flat_parameters.rbegin(), flat_parameters.rend(), [&](FlatParameter* flat) {
    if (!flat->has_grad()) return;
    std::vector<Piece> pieces;
    for (int member = 0; member < flat->layout().members(); ++member) {
      if (!only || only(flat->member(member).id)) pieces.push_back(flat->own_piece(member));
    }
    if (pieces.empty()) return;
    if (std::ssize(pieces) == flat->layout().members()) pieces = {{.numel = flat->layout().shard_numel()}};
    const auto add_pieces = [&](int64_t first, std::span<const Tensor> chunks) {
      for (const Piece& each : pieces) {
        const Piece piece = each.within(first, chunks[0].numel());
        kernels::add_to_norm(on, total, chunks[0].slice(piece.offset, piece.numel), measured);
      }
    };
    engine.offloader().for_each_chunk({{flat->grad_shard(), Access::kRead}}, add_pieces);
  });

  // Replicas hold the same gradients, so the sharding group alone counts each once.
  const Groups& groups = engine.groups();
  const bool on_device = &on.backend == &engine.backend();
  Communicator& group = on_device ? *groups.reduce : groups.shard_host();
  const Reduction merge = kind == Norm::kMax ? Reduction::kMax : Reduction::kSum;
  group.stream().follow(on.stream);
  on.stream.wait(group.all_reduce(total, merge, groups.label("gradient norm")));

  Clipping clipping{scratch({}, DType::kFloat32), scratch({}, DType::kFloat32)};
  kernels::clip_factor(on, clipping.norm, clipping.factor, total, max_norm, measured, loss_scale);
  if (!on_device) {
    on.stream.synchronize();
    clipping.norm = to_device(engine.backend().device(), clipping.norm.values<float>(), {});
  }
  return clipping;
}

Tensor clip_grad_norm(Engine& engine, float max_norm, Norm kind, float loss_scale) {
  const Clipping clipping = measure_gradients(engine, max_norm, kind, loss_scale);
  Offloader& offloader = engine.offloader();
  for (const auto& flat : engine.flat_parameters()) {
    if (!flat->has_grad()) continue;
    offloader.for_each_chunk({{flat->grad_shard(), Access::kUpdate}},
                             [&](int64_t /*first*/, std::span<const Tensor> chunks) {
                               kernels::scale(offloader.updater(), chunks[0], chunks[0], 1, clipping.factor);
                             });
  }
  return clipping.norm;
}

}  // namespace fsdp
