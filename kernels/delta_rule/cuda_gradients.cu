// The backward pass of the chunked delta rule, from the point where cuda.cu has computed the states and U again.
#include "kernels/cuda/rows.cuh"
#include "kernels/delta_rule/cuda_chunk.cuh"

namespace fsdp::kernels::cuda::delta {
namespace {

/// Goes back through each document with a slice of the state's gradient, and writes the gradient of the values.
FSDP_TILE_KERNEL scan_backward(call::DeltaRuleBackward c, Arrays arrays) {
  const Inputs& in = c.in;
  const int block = static_cast<int>(gridDim.x) - 1 - block_index();  // The last windows have the long scans.
  const int slices = tiles_in(in.value_size), slice = block % slices;
  for_window_chunks(in, arrays, block / slices, [&](HeadChunk at) {
    if (!at.chunk.last) return;
    for (KeyTiles dstate{};; at.chunk = in.chunk_of(at.row, at.chunk.index - 1)) {
      KeyTiles q{}, k{};
      at.for_key_tiles([&](int tile) { k[tile] = at.keys(tile); });
      const Tile dy = load_tile(c.dy, at.outputs(slice));
      const Tile scores = at.read(arrays.squares, kScores), solver = at.read(arrays.squares, kSolver);
      const Tile beta = at.gate(in.beta), from_start = at.from_start(), to_end = at.to_end(), whole = at.whole_decay();

      Tile du = multiply(Transposed{scores}, dy);
      at.for_key_tiles([&](int tile) { du = multiply(to_end * k[tile], dstate[tile], du); });
      at.for_key_tiles([&](int tile) { q[tile] = at.queries(tile); });
      const Tile dresidual = multiply(Transposed{solver}, du), dv = beta * dresidual;
      at.write(arrays.dresiduals, slice, dresidual);
      store_tile(c.dqkv, at.values(slice), dv);
      if (at.chunk.first) return;

      at.for_key_tiles([&](int tile) {
        dstate[tile] = multiply(Transposed{q[tile]}, from_start * dy, whole * dstate[tile]);
        dstate[tile] = multiply(Transposed{k[tile]}, Tile{} - from_start * dv, dstate[tile]);
        store_rows(at.state_tile(arrays.dstates, at.chunk.token, tile, slice), kSide, dstate[tile]);
      });
    }
  });
}

/// The products of a chunk's value-sized matrices with one tile of rows of its states, summed over the value columns.
struct StateProducts {
  FSDP_DEVICE StateProducts(const HeadChunk& at, const call::In& dys, int key_tile) {
    const Arrays& arrays = at.arrays;
#pragma unroll 1
    for (int tile = 0; tile < tiles_in(at.in.value_size); ++tile) {
      const Tile state =
          load_rows(at.state_tile(arrays.states, at.chunk.token, key_tile, tile), at.chunk.first ? 0 : kSide);
      const Tile dnext =
          load_rows(at.state_tile(arrays.dstates, at.last_token() + 1, key_tile, tile), at.chunk.last ? 0 : kSide);
      both = both + state * dnext;
      if (!at.chunk.last) u = multiply(at.read(arrays.updates, tile), Transposed{dnext}, u);
      if (at.chunk.first) continue;
      dy = multiply(load_tile(dys, at.outputs(tile)), Transposed{state}, dy);
      dresidual = multiply(at.read(arrays.dresiduals, tile), Transposed{state}, dresidual);
    }
  }

  Tile dy{}, dresidual{};  // Each times S'.
  Tile u{};                // Times the transposed gradient of the next S.
  Tile both{};             // S times that gradient, element by element.
};

/// Writes the gradients of the gates, and this value head's terms of those of the queries and the keys. The gates'
/// terms are summed along their rows only at the end.
FSDP_TILE_KERNEL chunk_gradients(call::DeltaRuleBackward c, Arrays arrays) {
  const Inputs& in = c.in;
  for_window_chunks(in, arrays, block_index(), [&](const HeadChunk& at) {
    Tile dscores{}, dsystem{}, dbeta{};
#pragma unroll 1
    for (int tile = 0; tile < tiles_in(in.value_size); ++tile) {
      const Tile u = at.read(arrays.updates, tile), dresidual = at.read(arrays.dresiduals, tile);
      dscores = multiply(load_tile(c.dy, at.outputs(tile)), Transposed{u}, dscores);
      dsystem = multiply(Tile{} - dresidual, Transposed{u}, dsystem);
      dbeta = dbeta + dresidual * load_tile(in.qkv, at.values(tile));
    }
    const Tile beta = at.gate(in.beta), from_start = at.from_start(), to_end = at.to_end();
    const Tile decay = at.read(arrays.squares, kDecay), overlaps = at.read(arrays.squares, kOverlaps);
    const Tile earlier = lower(filled(1), -1), not_earlier = filled(1) - earlier;
    const Tile pairs = dscores * at.read(arrays.squares, kScores) + beta * dsystem * overlaps;
    Tile dlog_decay = lower(multiply(not_earlier, pairs), -1);
    dbeta = dbeta + dsystem * overlaps;
    dscores = decay * dscores;
    const Tile doverlaps = lower(beta * decay * dsystem, -1);

    Tile dstarts{}, dends{};  // For the logarithms of from_start and to_end. The whole decay spans every token.
#pragma unroll 1
    for (int tile = 0; tile < tiles_in(in.key_size); ++tile) {
      const StateProducts with_state(at, c.dy, tile);
      const Tile q = at.queries(tile), k = at.keys(tile), dwhole = at.whole_decay() * with_state.both;
      const Tile dq = from_start * with_state.dy, dread = from_start * with_state.dresidual;
      const Tile dwritten = to_end * with_state.u;
      dbeta = dbeta - k * dread;
      dstarts = dstarts + q * dq - beta * k * dread + dwhole;
      dends = dends + k * dwritten + dwhole;
      at.write(arrays.dqueries, tile, multiply(dscores, k, dq));
      const Tile dk = multiply(Transposed{dscores}, q, dwritten - beta * dread);
      at.write(arrays.dkeys, tile, multiply(doverlaps, k, multiply(Transposed{doverlaps}, k, dk)));
    }
    dlog_decay = multiply(not_earlier, dstarts, multiply(earlier, dends, dlog_decay));
    at.write_gate(c.dlog_decay, multiply(dlog_decay, filled(1)));
    at.write_gate(c.dbeta, multiply(dbeta, filled(1)));
  });
}

/// It first adds what the value heads of the group have found, in their order.
FSDP_KERNEL normalize_backward(call::DeltaRuleBackward c, Arrays arrays) {
  const Inputs& in = c.in;
  const WarpHead own(in);
  if (own.token >= in.sequences.tokens()) return;
  const Array terms = own.head < in.key_heads ? arrays.dqueries : arrays.dkeys;
  const int members = static_cast<int>(in.group_size()), first = own.head % static_cast<int>(in.key_heads) * members;
  Floats<kMostKeyTiles> direction{}, gradient{};
  float along = 0;
  unroll<kMostKeyTiles>([&](int tile) {
    if (tile >= terms.strips) return;
    direction[tile] = own.in_array(arrays.directions, own.head, tile);
#pragma unroll 1
    for (int member = first; member < first + members; ++member) gradient[tile] += own.in_array(terms, member, tile);
    along = fmaf(gradient[tile], direction[tile], along);
  });
  along = warp_reduce(along, Sum{}) / (own.length * own.length);
  unroll<kMostKeyTiles>([&](int tile) {
    if (own.column(tile) >= in.key_size) return;
    store_element(c.dqkv, in.query_at(own.token, own.head) + own.column(tile),
                  fmaf(direction[tile], -along, gradient[tile]) * arrays.norm_factors[own.number]);
  });
}

}  // namespace

void launch_gradients(cudaStream_t stream, const call::DeltaRuleBackward& c, const Arrays& arrays) {
  launch_windows(scan_backward, c.in, tiles_in(c.in.value_size), stream, c, arrays);
  launch_windows(chunk_gradients, c.in, 1, stream, c, arrays);
  launch_threads(normalize_backward, WarpHead::threads(c.in), stream, c, arrays);
}

void preload_gradients() { preload(scan_backward, chunk_gradients, normalize_backward); }

}  // namespace fsdp::kernels::cuda::delta
