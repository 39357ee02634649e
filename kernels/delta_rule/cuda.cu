// The chunked delta rule, in fp32 whatever the tensors' dtype. calls.h has the formulas and their names.
//
// All that does not depend on the state is done for every chunk in parallel. Only the scans go through a document in
// order. The columns of a state never mix, so a block of a scan takes one tile's width of them, and keeps it in
// registers: 32 heads of size 128 give 128 blocks for each document.
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/run.h"
#include "kernels/delta_rule/cuda_chunk.cuh"

namespace fsdp::kernels::cuda {
namespace delta {
namespace {

FSDP_DEVICE float element(const call::In& x, int64_t at) {
  return with_type(x, [&](const auto* data) { return static_cast<float>(data[at]); });
}

FSDP_KERNEL normalize(Inputs in, Arrays arrays) {
  const WarpHead own(in);
  if (own.token >= in.sequences.tokens()) return;
  const auto x = generate<kMostKeyTiles>([&](int tile) {
    return own.column(tile) < in.key_size ? element(in.qkv, in.query_at(own.token, own.head) + own.column(tile)) : 0;
  });
  float squares = 0;
  unroll<kMostKeyTiles>([&](int tile) { squares = fmaf(x[tile], x[tile], squares); });
  const float factor = own.length / sqrtf(warp_reduce(squares, Sum{}) + call::kDeltaNormEpsilon);
  if (own.lane == 0) arrays.norm_factors[own.number] = factor;
  unroll<kMostKeyTiles>([&](int tile) {
    if (tile < arrays.directions.strips) own.in_array(arrays.directions, own.head, tile) = x[tile] * factor;
  });
}

/// Returns the inverse of I + x, where only the part of x below the diagonal counts. Each round joins the inverses of
/// neighbouring blocks on the diagonal, which is as stable as substitution.
FSDP_DEVICE Tile invert_unit_triangle(const Tile& x) {
  const auto joining = [&](int side) {
    return tabulate(
        [&](int i, int j, float value) { return j < i && (i ^ j) >= side && (i ^ j) < 2 * side ? value : 0; }, x);
  };
  Tile inverse = tabulate([](int i, int j) { return i == j ? 1.0f : 0.0f; }) - joining(1);
#pragma unroll 1
  for (int side = 2; side < kSide; side *= 2) inverse = inverse - multiply(multiply(inverse, joining(side)), inverse);
  return inverse;
}

/// Writes from_start and the squares: decay, the solver, decay * QK', and decay * KK' below the diagonal.
FSDP_TILE_KERNEL prepare_chunks(Inputs in, Arrays arrays) {
  for_window_chunks(in, arrays, block_index(), [&](const HeadChunk& at) {
    // Products with a triangle of ones are running sums. Its zeros must not meet an infinity, and exp(-200) is 0 too.
    const Tile log_decay = tabulate([](int, int, float x) { return x < -200 ? -200 : x; }, at.gate(in.log_decay));
    const auto exp_of_sums = [](const Tile& terms) {
      return tabulate([](int, int, float sum) { return expf(sum); }, multiply(lower(filled(1), 0), terms));
    };
    const Tile decay = lower(exp_of_sums(lower(log_decay, -1)), 0);
    at.write_gate(arrays.from_start, exp_of_sums(log_decay));

    Tile scores{}, overlaps{};
#pragma unroll 1
    for (int tile = 0; tile < tiles_in(in.key_size); ++tile) {
      const Tile q = at.queries(tile), k = at.keys(tile);
      scores = multiply(q, Transposed{k}, scores);
      overlaps = multiply(k, Transposed{k}, overlaps);
    }
    overlaps = lower(decay * overlaps, -1);
    at.write(arrays.squares, kDecay, decay);
    at.write(arrays.squares, kScores, decay * scores);
    at.write(arrays.squares, kOverlaps, overlaps);
    at.write(arrays.squares, kSolver, invert_unit_triangle(at.gate(in.beta) * overlaps));
  });
}

/// Takes a slice of the state through one chunk. Without y, it writes U and the next state for backward instead.
FSDP_DEVICE void advance(const HeadChunk& at, int slice, const call::Out& y, KeyTiles& state) {
  const Arrays& arrays = at.arrays;
  // The loads come first, so that their latencies overlap.
  KeyTiles k{};
  at.for_key_tiles([&](int tile) { k[tile] = at.keys(tile); });
  const Tile v = load_tile(at.in.qkv, at.values(slice)), solver = at.read(arrays.squares, kSolver);
  const Tile beta = at.gate(at.in.beta), from_start = at.from_start(), to_end = at.to_end(), whole = at.whole_decay();

  Tile predicted{};
  at.for_key_tiles([&](int tile) { predicted = multiply(k[tile], state[tile], predicted); });
  const Tile u = multiply(solver, beta * (v - from_start * predicted));
  if (y.data != nullptr) {
    // Each product's left factor is loaded during the product before it.
    Tile next = at.queries(0), read{};
    at.for_key_tiles([&](int tile) {
      const Tile q = next;
      next = tile + 1 < arrays.directions.strips ? at.queries(tile + 1) : at.read(arrays.squares, kScores);
      read = multiply(q, state[tile], read);
    });
    store_tile(y, at.outputs(slice), multiply(next, u, from_start * read));
  } else {
    at.write(arrays.updates, slice, u);
  }
  at.for_key_tiles([&](int tile) {
    state[tile] = multiply(Transposed{k[tile]}, to_end * u, whole * state[tile]);
    if (y.data != nullptr || at.chunk.last) return;
    store_rows(at.state_tile(arrays.states, at.last_token() + 1, tile, slice), kSide, state[tile]);
  });
}

FSDP_TILE_KERNEL scan(call::DeltaRule c, Arrays arrays) {
  const Inputs& in = c.in;
  const int slices = tiles_in(in.value_size), slice = block_index() % slices;
  for_window_chunks(in, arrays, block_index() / slices, [&](HeadChunk at) {
    if (!at.chunk.first) return;
    const auto carried = [&](int tile) {
      return Region{in.state_at(at.row, at.head) + (tile * in.value_size + slice) * kSide, in.value_size,
                    static_cast<int>(in.key_size) - tile * kSide, at.value_columns(slice)};
    };
    KeyTiles state{};
    if (c.state != nullptr) at.for_key_tiles([&](int tile) { state[tile] = load_tile({c.state}, carried(tile)); });
    for (;; at.chunk = in.chunk_of(at.row, at.chunk.end())) {
      advance(at, slice, c.y, state);
      if (at.chunk.last) break;
    }
    if (c.state != nullptr) at.for_key_tiles([&](int tile) { store_tile({c.state}, carried(tile), state[tile]); });
  });
}

/// A thread takes one column of a state, which it reads with the key, and then updates and reads with the query.
FSDP_KERNEL step(call::DeltaRuleStep c, Arrays arrays) {
  constexpr int kInFlight = 8;
  const Inputs& in = c.in;
  const Place at = place_in_matrix(in.value_size, 1);
  const int64_t row = at.row / in.value_heads;
  if (row >= in.sequences.batch) return;
  const int head = static_cast<int>(at.row - row * in.value_heads), key_head = head / static_cast<int>(in.group_size());
  const auto direction = [&](int of_head, int i) { return arrays.directions.at(of_head, i / kSide, row)[i % kSide]; };
  const auto q = [&](int i) { return direction(key_head, i); };
  const auto k = [&](int i) { return direction(static_cast<int>(in.key_heads) + key_head, i); };
  float* state = c.state + in.state_at(row, head) + at.column;
  const float decay = expf(in.log_decay[at.row]);
  const int rows = static_cast<int>(in.key_size);
  const int64_t stride = in.value_size;
  const auto for_decayed = [&](auto use) {
#pragma unroll 1
    for (int first = 0; first < rows; first += kInFlight) {
      const auto values =
          generate<kInFlight>([&](int i) { return first + i < rows ? state[(first + i) * stride] : 0; });
      unroll<kInFlight>([&](int i) {
        if (first + i < rows) use(first + i, decay * values[i]);
      });
    }
  };

  float predicted = 0, y = 0;
  for_decayed([&](int i, float value) { predicted = fmaf(k(i), value, predicted); });
  const float u = in.beta[at.row] * (element(in.qkv, in.value_at(row, head) + at.column) - predicted);
  for_decayed([&](int i, float value) {
    state[i * stride] = value = fmaf(k(i), u, value);
    y = fmaf(q(i), value, y);
  });
  store_element(c.y, at.offset, y);
}

/// The workspace of a pass, with all that comes before its scans enqueued.
struct Prepared {
  Prepared(const Queue& queue, const Inputs& in, Pass pass)
      : memory(queue.scratch(Arrays(in, pass).bytes)), arrays(in, pass, memory.data()) {
    launch_threads(normalize, WarpHead::threads(in), queue, in, arrays);
    if (pass != Pass::kStep) launch_windows(prepare_chunks, in, 1, queue, in, arrays);
  }

  Block memory;
  Arrays arrays;
};

}  // namespace
}  // namespace delta

void run(const Queue& queue, const call::DeltaRule& c) {
  const delta::Prepared work(queue, c.in, delta::Pass::kForward);
  delta::launch_windows(delta::scan, c.in, delta::tiles_in(c.in.value_size), queue, c, work.arrays);
}

void run(const Queue& queue, const call::DeltaRuleStep& c) {
  const delta::Prepared work(queue, c.in, delta::Pass::kStep);
  launch_threads(delta::step, c.in.sequences.batch * c.in.value_width(), queue, c, work.arrays);
}

void run(const Queue& queue, const call::DeltaRuleBackward& c) {
  const delta::Prepared work(queue, c.in, delta::Pass::kBackward);
  delta::launch_windows(delta::scan, c.in, delta::tiles_in(c.in.value_size), queue, call::DeltaRule{.in = c.in},
                        work.arrays);
  delta::launch_gradients(queue, c, work.arrays);
}

void load_delta_rule(KernelTable& table) {
  add_kernels(table, call::DeltaRuleCalls());
  preload(delta::normalize, delta::prepare_chunks, delta::scan, delta::step);
  delta::preload_gradients();
}

}  // namespace fsdp::kernels::cuda
