// Muon on shards. Momentum and weight decay are element-wise, so the state and the weights stay where they are. Only
// the direction of each matrix travels, in bf16: to one owner rank, which orthogonalises it, and back.
#pragma once

#include <array>

#include "sharding/layout.h"
#include "sharding/unfused_update.h"

namespace fsdp {

/// Throws unless the parameter is a matrix or a stack of matrices.
void require_matrices(const ParameterSpec& spec);

/// One step of Muon. The matrices are sorted by their work and taken in rounds, of which rank r owns matrix r. While a
/// rank computes, the next round's directions arrive and the last round's results leave:
///
///     reduce stream    in 1 | in 2      | out 1 | in 3      | out 2 | ...
///     compute stream        | Newton-Schulz 1   | Newton-Schulz 2   | ...
///
/// All ranks take the same memory, whichever matrices they own, so the plan of one is true of all.
class MuonUpdate {
 public:
  /// All ranks give the same parameters, in the same order.
  MuonUpdate(Engine& engine, const Muon& rule, const std::vector<UpdatedParameter>& parameters);

  /// Runs the matmuls of every shape once, so that all ranks' workspaces grow alike.
  void warm_up() const;
  /// Multiplies each gradient by `grad_factor` first. Call it inside Engine::update_shards. Collective.
  void run(float grad_factor);

 private:
  struct Matrix {
    /// Returns the part that a rank holds, with its first element counted within this matrix.
    Piece held_by(int rank) const;

    UpdatedParameter parameter;
    int64_t first;  // It is the index of the matrix's first element within a stack.
    Shape shape;
  };

  /// The bf16 memory of a round that is under way.
  struct Buffers {
    Tensor whole;   // It has this rank's own matrix.
    Tensor pieces;  // It has this rank's parts of the others, end to end.
    Event moved;
  };

  enum class Direction : uint8_t { kToOwner, kFromOwner };

  std::span<const Matrix> matrices_of(int64_t round) const;
  Buffers& buffers_of(int64_t round) { return buffers_[round % buffers_.size()]; }
  void allocate();
  /// Returns where this rank's part of each of the round's matrices lies in its buffers.
  std::vector<Tensor> own_parts(int64_t round);

  void start(int64_t round, float grad_factor);
  void move(int64_t round, Direction direction);
  void orthogonalize(const Tensor& x, int steps) const;
  void finish(int64_t round);

  Engine& engine_;
  Backend& backend_;
  Communicator& group_;
  const Muon& rule_;
  std::vector<Matrix> matrices_;
  int64_t rounds_ = 0;
  std::array<Buffers, 3> buffers_;
  Tensor chunks_;  // Two rows of fp32, through which the shards pass wherever they are offloaded to.
  Tensor sums_, gram_, polynomial_;
};

}  // namespace fsdp
