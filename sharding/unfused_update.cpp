#include "sharding/unfused_update.h"

#include <algorithm>
#include <cstring>

#include "runtime/check.h"
#include "sharding/flat_parameter.h"

namespace fsdp {
namespace {

const Shape& shape_of(const UpdatedParameter& parameter) { return parameter.spec().shape; }

RuleArguments allocate_arguments(Backend& backend, const UpdateRule& rule, const Shape& shape) {
  const auto empty = [&] { return Tensor::empty(backend.device(), shape, DType::kFloat32); };
  RuleArguments arguments{.on = backend, .weight = empty(), .grad = empty()};
  arguments.state.resize(rule.state_names().size());
  std::ranges::generate(arguments.state, empty);
  return arguments;
}

/// Takes `steps` steps on the elements from `first` on of a made-up parameter, and returns their weights.
Tensor train_made_up(Backend& backend, const UpdateRule& rule, const Shape& shape, int64_t first, int steps) {
  const auto randomize = [&](const Tensor& values, uint64_t key) {
    kernels::fill_random(backend, values, first, {kernels::Random::Distribution::kNormal, 1, key});
  };
  RuleArguments arguments = allocate_arguments(backend, rule, shape);
  randomize(arguments.weight, 0);
  for (const Tensor& array : arguments.state) kernels::zero(backend, array);
  for (; arguments.step <= steps; ++arguments.step) {
    if (!arguments.grad.defined()) arguments.grad = Tensor::empty(backend.device(), shape, DType::kFloat32);
    randomize(arguments.grad, arguments.step);
    RuleAccess::apply(rule, arguments);
  }
  return arguments.weight;
}

/// An array that a rank holds a shard of, and the tensor through which the rule sees it.
struct ArrayAndCopy {
  ShardArray* array;
  Tensor copy;
};

/// Lists the arrays that a rule changes: the master weights, and then the state.
std::vector<ArrayAndCopy> rule_outputs(const UpdatedParameter& parameter, const RuleArguments& arguments) {
  std::vector<ArrayAndCopy> outputs{{&parameter.flat->shard(), arguments.weight}};
  for (size_t i = 0; i < arguments.state.size(); ++i) outputs.push_back({&parameter.state[i], arguments.state[i]});
  return outputs;
}

std::vector<ArrayAndCopy> rule_inputs(const UpdatedParameter& parameter, const RuleArguments& arguments) {
  std::vector<ArrayAndCopy> inputs = rule_outputs(parameter, arguments);
  inputs.push_back({&parameter.flat->grad_shard(), arguments.grad});
  return inputs;
}

}  // namespace

const ParameterSpec& UpdatedParameter::spec() const { return flat->member(member).spec; }

/// The CPU's chunks stay in its caches. A GPU needs larger ones to hide the cost of launching each kernel.
int64_t update_chunk_limit(const Engine& engine) {
  return engine.options().offload.chunk_numel * (engine.backend().device().space() == Space::kHost ? 1 : 16);
}

// Activations have no fences, so each transfer both follows the compute stream and holds it back.

void load_for_update(Engine& engine, const Tensor& to, ShardArray& from, int64_t first) {
  Stream& compute = engine.backend().device().compute();
  Stream& uploads = engine.offloader().uploads(compute);
  uploads.follow(compute);
  compute.wait(engine.offloader().read(uploads, to, from, first));
}

void store_from_update(Engine& engine, ShardArray& to, int64_t first, const Tensor& from) {
  Stream& compute = engine.backend().device().compute();
  Stream& downloads = engine.offloader().downloads(compute);
  downloads.follow(compute);
  compute.wait(engine.offloader().write(downloads, to, from, first));
}

void require_elementwise(Backend& backend, const UpdateRule& rule) {
  constexpr int64_t kNumel = 200, kCut = 3;
  UpdateRule probe = rule;
  probe.set_lr(0.125);  // A schedule may start from a rate of 0, at which all rules agree.
  // The second step shows what the first has left in the state.
  const auto train = [&](int64_t first, int64_t numel) {
    return to_host<float>(backend.device(), train_made_up(backend, probe, {numel}, first, 2));
  };
  const std::vector<float> whole = train(0, kNumel);
  const auto same_alone = [&](int64_t first, int64_t numel) {
    return std::memcmp(train(first, numel).data(), &whole[first], numel * sizeof(float)) == 0;
  };
  require(same_alone(0, kCut) && same_alone(kCut, kNumel - kCut),
          "{}'s update() is not element-wise, so its result would depend on how a parameter is sharded. Name it "
          "update_matrix(), which gets each parameter whole",
          rule.name());
}

UnfusedUpdate::UnfusedUpdate(Engine& engine, const UpdateRule& rule, std::vector<UpdatedParameter> parameters)
    : engine_(engine),
      device_(engine.backend().device()),
      rule_(rule),
      whole_matrices_(RuleAccess::kind(rule) == RuleKind::kMatrix),
      parameters_(std::move(parameters)) {
  std::erase_if(parameters_, [](const UpdatedParameter& each) { return shape_of(each).numel() == 0; });
  std::ranges::stable_sort(parameters_, std::greater(),
                           [](const UpdatedParameter& each) { return shape_of(each).numel(); });

  const int64_t limit = update_chunk_limit(engine);
  for (const UpdatedParameter& each : parameters_) {
    chunk_numel_ = std::max(chunk_numel_, std::min({limit, shape_of(each).numel(), each.flat->layout().shard_numel()}));
  }
  if (whole_matrices_ && engine.groups().reduce->size() > 1) {
    staging_ = Tensor::empty(device_, {chunk_numel_}, DType::kFloat32);
  }
}

void UnfusedUpdate::warm_up() const {
  std::vector<Shape> shapes;
  for (const UpdatedParameter& each : parameters_) {
    const Shape shape = whole_matrices_ ? shape_of(each) : Shape{chunk_numel_};
    if (std::ranges::find(shapes, shape) == shapes.end()) shapes.push_back(shape);
  }
  for (const Shape& shape : shapes) train_made_up(engine_.backend(), rule_, shape, 0, 1);
}

void UnfusedUpdate::run(float grad_factor) const {
  if (!whole_matrices_) {
    for (const UpdatedParameter& each : parameters_) update_in_chunks(each, grad_factor);
    return;
  }
  // The matrices are sorted by size, so the ranks of a round have about as much to do.
  const size_t ranks = engine_.groups().reduce->size();
  for (size_t first = 0; first < parameters_.size(); first += ranks) {
    update_round(std::span(parameters_).subspan(first, std::min(ranks, parameters_.size() - first)), grad_factor);
  }
}

RuleArguments UnfusedUpdate::allocate(const Shape& shape, int64_t step) const {
  RuleArguments arguments = allocate_arguments(engine_.backend(), rule_, shape);
  arguments.step = step;
  return arguments;
}

void UnfusedUpdate::apply(RuleArguments& arguments, float grad_factor) const {
  if (grad_factor != 1) kernels::scale(arguments.on, arguments.grad, arguments.grad, grad_factor);
  RuleAccess::apply(rule_, arguments);
}

/// A chunk never reaches into the padding, which must stay zero whatever the rule would make of zeros.
void UnfusedUpdate::update_in_chunks(const UpdatedParameter& parameter, float grad_factor) const {
  const Piece own = parameter.flat->own_piece(parameter.member);
  for (int64_t done = 0; done < own.numel; done += chunk_numel_) {
    RuleArguments chunk = allocate({std::min(chunk_numel_, own.numel - done)}, parameter.step);
    chunk.parameter = parameter.flat->member(parameter.member).id;
    chunk.first = own.first + done;
    for (const auto& [array, copy] : rule_inputs(parameter, chunk))
      load_for_update(engine_, copy, *array, own.offset + done);
    apply(chunk, grad_factor);
    for (const auto& [array, copy] : rule_outputs(parameter, chunk))
      store_from_update(engine_, *array, own.offset + done, copy);
  }
}

/// Rank r owns matrix r of the round, so no rank ever holds more than one whole matrix.
void UnfusedUpdate::update_round(std::span<const UpdatedParameter> matrices, float grad_factor) const {
  const int rank = engine_.groups().reduce->rank();
  const int owners = static_cast<int>(matrices.size());
  RuleArguments whole = rank < owners ? allocate(shape_of(matrices[rank]), matrices[rank].step) : allocate({0}, 1);
  for (int owner = 0; owner < owners; ++owner) move_matrix(matrices[owner], owner, whole, Direction::kToOwner);
  if (rank < owners) apply(whole, grad_factor);
  for (int owner = 0; owner < owners; ++owner) move_matrix(matrices[owner], owner, whole, Direction::kFromOwner);
}

/// Moves a matrix between its shards and `whole` on its owner. All ranks walk the same list of transfers and make those
/// that involve them, so no two ranks can wait for each other in different transfers.
void UnfusedUpdate::move_matrix(const UpdatedParameter& matrix, int owner, const RuleArguments& whole,
                                Direction direction) const {
  Communicator& group = *engine_.groups().reduce;
  Stream& compute = device_.compute();
  const bool to_owner = direction == Direction::kToOwner;
  const bool owns = group.rank() == owner;
  const std::string label = engine_.groups().label("update of " + matrix.spec().name);
  const auto exchange = [&](const Tensor& values, int peer) {
    group.stream().follow(compute);
    compute.wait(to_owner == owns ? group.receive(values, peer, label) : group.send(values, peer, label));
  };

  for (const auto& [array, copy] : to_owner ? rule_inputs(matrix, whole) : rule_outputs(matrix, whole)) {
    for (int holder = 0; holder < group.size(); ++holder) {
      const bool holds = group.rank() == holder;
      if (!owns && !holds) continue;
      const Piece piece = matrix.flat->layout().piece(matrix.member, holder);
      for (int64_t done = 0; done < piece.numel; done += chunk_numel_) {
        const int64_t numel = std::min(chunk_numel_, piece.numel - done);
        const Tensor chunk = owns ? copy.flatten().slice(piece.first + done, numel) : staging_.slice(0, numel);
        if (holds && to_owner) load_for_update(engine_, chunk, *array, piece.offset + done);
        if (holder != owner) exchange(chunk, owns ? holder : owner);
        if (holds && !to_owner) store_from_update(engine_, *array, piece.offset + done, chunk);
      }
    }
  }
}

}  // namespace fsdp
