// How the blocks of the delta rule's kernels find their chunks, and a chunk its tiles.
//
// A block has one value head and one aligned window of a row's tokens, and takes the chunks that begin in that window.
// So the grid follows from the batch's shape, and the host needs to know nothing about the documents.
#pragma once

#include "kernels/delta_rule/cuda_tile.cuh"
#include "kernels/delta_rule/workspace.h"

namespace fsdp::kernels::cuda::delta {

using Inputs = call::DeltaRuleInputs;

/// The tiles across the widest key head.
inline constexpr int kMostKeyTiles = call::kMostDeltaKeySize / kSide;
using KeyTiles = std::array<Tile, kMostKeyTiles>;

FSDP_HOST_DEVICE inline int tiles_in(int64_t extent) { return static_cast<int>(ceil_div<int64_t>(extent, kSide)); }

FSDP_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }

/// One chunk of one value head. A `tile` counts along the columns of a head.
struct HeadChunk {
  FSDP_DEVICE Tile read(const Array& array, int tile) const { return read(array, head, tile); }
  FSDP_DEVICE Tile read(const Array& array, int of_head, int tile) const {
    return load_rows(array.at(of_head, tile, chunk.token), chunk.size);
  }
  FSDP_DEVICE void write(const Array& array, int tile, const Tile& x) const {
    store_rows(array.at(head, tile, chunk.token), chunk.size, x);
  }

  FSDP_DEVICE Tile queries(int tile) const { return read(arrays.directions, key_head, tile); }
  FSDP_DEVICE Tile keys(int tile) const {
    return read(arrays.directions, static_cast<int>(in.key_heads) + key_head, tile);
  }

  FSDP_DEVICE int value_columns(int tile) const { return static_cast<int>(in.value_size) - tile * kSide; }
  /// These return where a tile of the values lies in qkv, and a tile of the outputs in y.
  FSDP_DEVICE Region values(int tile) const {
    return {in.value_at(chunk.token, head) + tile * kSide, in.qkv_width(), chunk.size, value_columns(tile)};
  }
  FSDP_DEVICE Region outputs(int tile) const {
    return {in.output_at(chunk.token, head) + tile * kSide, in.value_width(), chunk.size, value_columns(tile)};
  }

  FSDP_DEVICE Tile gate(const float* gates) const {
    return load_column(gates + in.gate_at(chunk.token, head), static_cast<int>(in.value_heads), chunk.size);
  }
  FSDP_DEVICE void write_gate(float* gates, const Tile& x) const {
    store_column(gates + in.gate_at(chunk.token, head), static_cast<int>(in.value_heads), chunk.size, x);
  }

  FSDP_DEVICE Tile from_start() const { return gate(arrays.from_start); }
  FSDP_DEVICE Tile whole_decay() const { return filled(arrays.from_start[in.gate_at(last_token(), head)]); }
  FSDP_DEVICE Tile to_end() const { return load_column(arrays.squares.at(head, kDecay, last_token()), 1, chunk.size); }
  FSDP_DEVICE int64_t last_token() const { return chunk.token + chunk.size - 1; }

  /// Returns where a tile lies of the state, or of its gradient, before the chunk that begins at `token`.
  FSDP_DEVICE float* state_tile(const Array& states, int64_t token, int key_tile, int value_tile) const {
    return states.at(head, value_tile, (token / kSide * arrays.directions.strips + key_tile) * kSide);
  }

  /// Calls `body` with the number of each tile of the keys, unrolled, so that KeyTiles stay in registers.
  template <class Body>
  FSDP_DEVICE void for_key_tiles(Body body) const {
    unroll<kMostKeyTiles>([&](int tile) {
      if (tile < arrays.directions.strips) body(tile);
    });
  }

  const Inputs& in;
  const Arrays& arrays;
  int row, head, key_head;
  call::DeltaChunk chunk;
};

/// Launches a block for each window and value head, or for each of so many slices of the head's columns.
template <class Kernel, class... Arguments>
void launch_windows(Kernel kernel, const Inputs& in, int64_t slices, cudaStream_t stream,
                    const Arguments&... arguments) {
  const int64_t blocks = in.sequences.batch * tiles_in(in.sequences.length) * in.value_heads * slices;
  launch(kernel, static_cast<unsigned>(blocks), kTileThreads, stream, arguments...);
}

/// Calls `body` with each chunk that begins in a window. `item` counts the heads fastest and the windows slowest, so
/// that the long scans of whole rows start before the blocks that find nothing to do.
template <class Body>
FSDP_DEVICE void for_window_chunks(const Inputs& in, const Arrays& arrays, int item, Body body) {
  const int heads = static_cast<int>(in.value_heads), batch = static_cast<int>(in.sequences.batch);
  const int head = item % heads, key_head = head / (heads / static_cast<int>(in.key_heads)), row = item / heads % batch;
  const int64_t begin = int64_t{item / heads / batch} * kSide;
  const int64_t end = std::min(begin + kSide, in.sequences.length);
  for (int64_t index = begin; index < end;) {
    const HeadChunk at{in, arrays, row, head, key_head, in.chunk_of(row, index)};
    if (at.chunk.index >= begin) body(at);
    index = at.chunk.end();
  }
}

/// The query head or key head that a warp takes. A lane takes one column of each tile.
struct WarpHead {
  explicit FSDP_DEVICE WarpHead(const Inputs& in)
      : number(thread_index() / kLanes),
        token(number / (2 * in.key_heads)),
        head(static_cast<int>(number - token * 2 * in.key_heads)),
        lane(static_cast<int>(threadIdx.x) % kLanes),
        length(head < in.key_heads ? in.query_length() : 1) {}

  static int64_t threads(const Inputs& in) { return in.sequences.tokens() * 2 * in.key_heads * kLanes; }
  FSDP_DEVICE int column(int tile) const { return tile * kSide + lane; }
  FSDP_DEVICE float& in_array(const Array& array, int of_head, int tile) const {
    return array.at(of_head, tile, token)[lane];
  }

  int64_t number, token;
  int head, lane;  // The key heads are numbered after the query heads.
  float length;
};

// These are in cuda_gradients.cu.

void launch_gradients(cudaStream_t stream, const call::DeltaRuleBackward& c, const Arrays& arrays);
void preload_gradients();

}  // namespace fsdp::kernels::cuda::delta
