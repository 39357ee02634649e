#include "sharding/muon.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/map/map.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "sharding/flat_parameter.h"

namespace fsdp {
namespace {

using kernels::Write;

int64_t shorter_side(const Shape& shape) { return std::min(shape[0], shape[1]); }

/// An iteration has two matmuls with the whole matrix, and one of its Gram matrix with itself.
double newton_schulz_work(const Shape& shape) {
  const auto side = static_cast<double>(shorter_side(shape));
  return side * (2 * static_cast<double>(shape.numel()) + side * side);
}

Tensor leading(const Tensor& buffer, const Shape& shape) { return buffer.slice(0, shape.numel()).reshape(shape); }

double rate_adjustment(const Muon& rule, const Shape& shape) {
  const auto rows = static_cast<double>(shape[0]), columns = static_cast<double>(shape[1]);
  return rule.match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns)) : std::sqrt(std::max(1.0, rows / columns));
}

}  // namespace

void require_matrices(const ParameterSpec& spec) {
  require(spec.shape.dims() == 2 || spec.shape.dims() == 3,
          "Muon updates matrices and stacks of them, but '{}' has shape {}. Give it to AdamW, with a filter", spec.name,
          spec.shape);
}

Piece MuonUpdate::Matrix::held_by(int rank) const {
  const Layout& layout = parameter.flat->layout();
  return Piece{.offset = layout.offset(parameter.member) + first, .numel = shape.numel()}.within(
      rank * layout.shard_numel(), layout.shard_numel());
}

MuonUpdate::MuonUpdate(Engine& engine, const Muon& rule, const std::vector<UpdatedParameter>& parameters)
    : engine_(engine), backend_(engine.backend()), group_(*engine.groups().reduce), rule_(rule) {
  for (const UpdatedParameter& parameter : parameters) {
    const Shape& stack = parameter.spec().shape;
    const Shape shape{stack[-2], stack[-1]};
    for (int64_t first = 0; first < stack.numel(); first += shape.numel())
      matrices_.push_back({parameter, first, shape});
  }
  std::ranges::stable_sort(matrices_, std::greater(),
                           [](const Matrix& each) { return newton_schulz_work(each.shape); });
  rounds_ = ceil_div(std::ssize(matrices_), group_.size());
  allocate();
}

std::span<const MuonUpdate::Matrix> MuonUpdate::matrices_of(int64_t round) const {
  const std::span rest = std::span(matrices_).subspan(round * group_.size());
  return rest.first(std::min<size_t>(rest.size(), group_.size()));
}

void MuonUpdate::allocate() {
  int64_t largest = 0, side = 0, pieces = 0;
  for (int64_t round = 0; round < rounds_; ++round) {
    std::vector<int64_t> held(group_.size());
    for (int owner = 0; const Matrix& matrix : matrices_of(round)) {
      largest = std::max(largest, matrix.shape.numel());
      side = std::max(side, shorter_side(matrix.shape));
      for (int holder = 0; holder < group_.size(); ++holder) {
        if (holder != owner) held[holder] += matrix.held_by(holder).numel;
      }
      ++owner;
    }
    pieces = std::max(pieces, std::ranges::max(held));
  }
  const auto halves = [&](int64_t numel) { return Tensor::empty(backend_.device(), {numel}, DType::kBFloat16); };
  sums_ = Tensor::empty(backend_.device(), {largest}, DType::kFloat32);
  for (Buffers& each : buffers_) each = {halves(largest), halves(pieces)};
  gram_ = halves(side * side);
  polynomial_ = halves(side * side);
  chunks_ = Tensor::empty(backend_.device(), {2, std::min(largest, update_chunk_limit(engine_))}, DType::kFloat32);
}

std::vector<Tensor> MuonUpdate::own_parts(int64_t round) {
  const Buffers& buffers = buffers_of(round);
  std::vector<Tensor> parts;
  int64_t used = 0;
  for (const Matrix& matrix : matrices_of(round)) {
    const Piece own = matrix.held_by(group_.rank());
    const bool owns = std::ssize(parts) == group_.rank();
    parts.push_back(owns ? buffers.whole.slice(own.first, own.numel)
                         : buffers.pieces.slice(std::exchange(used, used + own.numel), own.numel));
  }
  return parts;
}

void MuonUpdate::warm_up() const {
  std::vector<Shape> shapes;
  for (const Matrix& matrix : matrices_) {
    if (std::ranges::count(shapes, matrix.shape) > 0) continue;
    const Tensor x = leading(buffers_.front().whole, shapes.emplace_back(matrix.shape));
    kernels::zero(backend_, x);
    orthogonalize(x, 1);
  }
}

void MuonUpdate::run(float grad_factor) {
  if (rounds_ == 0) return;
  start(0, grad_factor);
  for (int64_t round = 0; round < rounds_; ++round) {
    if (round + 1 < rounds_) start(round + 1, grad_factor);
    const Buffers& buffers = buffers_of(round);
    backend_.device().compute().wait(buffers.moved);
    if (const std::span matrices = matrices_of(round); group_.rank() < std::ssize(matrices)) {
      orthogonalize(leading(buffers.whole, matrices[group_.rank()].shape), rule_.ns_steps);
    }
    move(round, Direction::kFromOwner);
    if (round > 0) finish(round - 1);
  }
  finish(rounds_ - 1);
}

/// Advances the momentum of this rank's parts, and sends their directions to the owners.
void MuonUpdate::start(int64_t round, float grad_factor) {
  const auto momentum = static_cast<float>(rule_.momentum);
  const std::vector<Tensor> parts = own_parts(round);
  for (size_t i = 0; const Matrix& matrix : matrices_of(round)) {
    const Tensor& part = parts[i++];
    const int64_t offset = matrix.held_by(group_.rank()).offset;
    for (int64_t done = 0; done < part.numel(); done += chunks_.shape()[1]) {
      const Shape shape{std::min(chunks_.shape()[1], part.numel() - done)};
      const Tensor grad = leading(chunks_.slice(0, 1).flatten(), shape);
      const Tensor average = leading(chunks_.slice(1, 1).flatten(), shape);
      load_for_update(engine_, grad, matrix.parameter.flat->grad_shard(), offset + done);
      load_for_update(engine_, average, matrix.parameter.state.front(), offset + done);
      kernels::scale(backend_, grad, grad, static_cast<float>(1 - rule_.momentum) * grad_factor);
      kernels::scale(backend_, average, average, momentum);
      kernels::copy(backend_, {average, Write::kAdd}, grad);
      store_from_update(engine_, matrix.parameter.state.front(), offset + done, average);
      if (rule_.nesterov) kernels::scale(backend_, {grad, Write::kAdd}, average, momentum);
      kernels::copy(backend_, part.slice(done, shape.numel()), rule_.nesterov ? grad : average);
    }
  }
  move(round, Direction::kToOwner);
}

/// All ranks walk the same list of transfers and make those that involve them, so no two ranks can wait for each other
/// in different transfers.
void MuonUpdate::move(int64_t round, Direction direction) {
  Buffers& buffers = buffers_of(round);
  const std::vector<Tensor> parts = own_parts(round);
  group_.stream().follow(backend_.device().compute());
  for (int owner = 0; const Matrix& matrix : matrices_of(round)) {
    const bool owns = owner == group_.rank();
    const std::string label = engine_.groups().label("update of " + matrix.parameter.spec().name);
    for (int holder = 0; holder < group_.size(); ++holder) {
      const Piece piece = matrix.held_by(holder);
      if (holder == owner || piece.numel == 0 || (!owns && holder != group_.rank())) continue;
      const Tensor values = owns ? buffers.whole.slice(piece.first, piece.numel) : parts[owner];
      const int peer = owns ? holder : owner;
      owns == (direction == Direction::kToOwner) ? group_.receive(values, peer, label)
                                                 : group_.send(values, peer, label);
    }
    ++owner;
  }
  buffers.moved = group_.stream().record();
}

/// The quintic Newton-Schulz iteration, which takes all singular values to near 1. It rounds to bf16 where PyTorch
/// does. A tall matrix is multiplied from the right, which spares transposing it.
void MuonUpdate::orthogonalize(const Tensor& x, int steps) const {
  constexpr float kLinear = 3.4445F, kCubic = -4.775F, kQuintic = 2.0315F;
  const bool tall = x.shape()[0] > x.shape()[1];
  const Shape square{shorter_side(x.shape()), shorter_side(x.shape())};
  const Tensor gram = leading(gram_, square), polynomial = leading(polynomial_, square);
  const Tensor square_sums = leading(sums_, square), sums = leading(sums_, x.shape());

  // The Frobenius norm bounds the largest singular value.
  const auto scalar = [&](DType dtype) { return Tensor::empty(backend_.device(), {}, dtype); };
  const Tensor total = kernels::make_exact_total(backend_), norm = scalar(DType::kFloat32);
  const Tensor divisor = scalar(DType::kBFloat16);
  kernels::copy(backend_, sums, x);
  kernels::add_to_norm(backend_, total, sums);
  kernels::clip_factor(backend_, norm, scalar(DType::kFloat32), total, std::numeric_limits<float>::infinity());
  kernels::map(backend_, divisor, kernels::Function::kMaximum, norm, rule_.epsilon);
  kernels::map(backend_, x, kernels::Function::kDivide, x, divisor);

  for (int step = 0; step < steps; ++step) {
    kernels::matmul(backend_, gram, x, x, {.transpose_a = tall, .transpose_b = !tall});
    kernels::scale(backend_, square_sums, gram, kCubic / kQuintic);
    kernels::matmul(backend_, {square_sums, Write::kAdd}, gram, gram);
    kernels::scale(backend_, polynomial, square_sums, kQuintic);
    kernels::scale(backend_, sums, x, kLinear);
    kernels::matmul(backend_, {sums, Write::kAdd}, tall ? x : polynomial, tall ? polynomial : x);
    kernels::copy(backend_, x, sums);
  }
}

/// Applies this rank's parts of the results to its master weights.
void MuonUpdate::finish(int64_t round) {
  backend_.device().compute().wait(buffers_of(round).moved);
  const std::vector<Tensor> parts = own_parts(round);
  for (size_t i = 0; const Matrix& matrix : matrices_of(round)) {
    const Tensor& part = parts[i++];
    const int64_t offset = matrix.held_by(group_.rank()).offset;
    const auto rate = static_cast<float>(rule_.lr * rate_adjustment(rule_, matrix.shape));
    for (int64_t done = 0; done < part.numel(); done += chunks_.shape()[1]) {
      const Tensor weights = chunks_.flatten().slice(0, std::min(chunks_.shape()[1], part.numel() - done));
      load_for_update(engine_, weights, matrix.parameter.flat->shard(), offset + done);
      kernels::scale(backend_, weights, weights, static_cast<float>(1 - rule_.lr * rule_.weight_decay));
      kernels::scale(backend_, {weights, Write::kAdd}, part.slice(done, weights.numel()), -rate);
      store_from_update(engine_, matrix.parameter.flat->shard(), offset + done, weights);
    }
  }
}

}  // namespace fsdp
