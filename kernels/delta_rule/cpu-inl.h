// A thread takes one key head of one row, a chunk at a time, with all the value heads that share it. So it alone adds
// to the gradients of that head's queries and keys. calls.h has the formulas and their names.
#include "kernels/delta_rule/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {
namespace delta {

#include "kernels/delta_rule/cpu_matrix-inl.h"

using call::DeltaChunk;
using call::kDeltaChunk;
using Inputs = call::DeltaRuleInputs;
using PerToken = std::array<float, kDeltaChunk>;

/// Holds in the lanes whose column comes before `column`.
template <class At>
HWY_INLINE Condition before(At at, int64_t column) {
  return to_floats(count_from(at.index)) < static_cast<float>(column);
}

/// The queries or the keys of a chunk, scaled to one length.
struct Directions {
  Directions(Arena& arena, const Inputs& in, int64_t at, int64_t tokens, float wanted_length)
      : rows(arena.take(tokens, in.key_size)), length(wanted_length) {
    read_rows(rows, in.qkv + at, in.qkv_width());
    for (int64_t i = 0; i < tokens; ++i) {
      factors[i] = length / std::sqrt(dot_product({rows[i]}, {rows[i]}, rows.columns) + call::kDeltaNormEpsilon);
    }
    scale_rows(rows, rows, factors.data());
  }

  /// Turns the gradient of the scaled rows into that of the given ones.
  void backward(Matrix gradient) const {
    PerToken along;
    for (int64_t i = 0; i < rows.rows; ++i)
      along[i] = dot_product({gradient[i]}, {rows[i]}, rows.columns) / (length * length);
    assign(gradient,
           [&](int64_t i, auto at) { return fma(load(rows[i], at), -along[i], load(gradient[i], at)) * factors[i]; });
  }

  Matrix rows;
  float length;
  PerToken factors;
};

/// What the value heads of a group share in a chunk, whether or not its outputs are wanted.
struct Keys {
  Keys(Arena& arena, const Inputs& in, const DeltaChunk& chunk, int64_t head)
      : k(arena, in, in.key_at(chunk.token, head), chunk.size, 1),
        columns(arena.transpose(k.rows)),
        overlaps(arena.product(k.rows, columns)) {}

  Directions k;
  Matrix columns, overlaps;  // K' and KK'.
};

struct Queries {
  Queries(Arena& arena, const Inputs& in, const DeltaChunk& chunk, int64_t head, const Keys& keys)
      : q(arena, in, in.query_at(chunk.token, head), chunk.size, in.query_length()),
        scores(arena.product(q.rows, keys.columns)) {}

  Directions q;
  Matrix scores;  // QK'.
};

/// What a chunk writes to the state of one value head.
struct Update {
  Update(Arena& arena, const Inputs& in, const DeltaChunk& chunk, int64_t head, const Keys& keys, Matrix state)
      : decay(arena.take(chunk.size, kDeltaChunk)),
        solver(arena.take(chunk.size, kDeltaChunk)),
        residual(arena.product(keys.k.rows, state)) {
    find_decays(in, chunk, head);
    find_solver(keys.overlaps);
    const Matrix wanted = arena.take(chunk.size, in.value_size);
    read_rows(wanted, in.qkv + in.value_at(chunk.token, head), in.qkv_width());
    assign(residual,
           [&](int64_t i, auto at) { return fma(load(residual[i], at), -from_start[i], load(wanted[i], at)); });
    scale_rows(wanted, residual, beta.data());
    u = arena.product(solver, wanted);
  }

  void find_decays(const Inputs& in, const DeltaChunk& chunk, int64_t head) {
    PerToken sums{};
    float total = 0;
    for (int64_t i = 0; i < chunk.size; ++i) {
      const float log_decay = in.log_decay[in.gate_at(chunk.token + i, head)];
      beta[i] = in.beta[in.gate_at(chunk.token + i, head)];
      from_start[i] = total += log_decay;
      for (Whole at{0}; at.index < kDeltaChunk; at.index += kLanes) {
        const Floats sum = select(before(at, i), load(sums.data(), at) + log_decay, 0.0f);
        store(sums.data(), at, sum);
        store(decay[i], at, select(before(at, i + 1), exp(sum), 0.0f));
      }
    }
    for_vectors(0, chunk.size, [&](auto at) { store(from_start.data(), at, exp(load(from_start.data(), at))); });
  }

  /// Forward substitution. The decays factor out of the inverse, and inside it their products would be denormal.
  void find_solver(Matrix overlaps) {
    for (int64_t i = 0; i < solver.rows; ++i) {
      const Matrix row{solver[i], 1, kDeltaChunk, solver.row_step};
      multiply(row, {overlaps[i], 1, i, 0}, {solver.data, i, kDeltaChunk, solver.row_step}, false);
      scale_all(row, row, -beta[i]);
      solver[i][i] = 1;
    }
    solver.columns = decay.columns = solver.rows;
    solver = decayed(solver, solver);
  }

  /// Sets y to decay * x, and returns it.
  Matrix decayed(Matrix y, Matrix x) const {
    assign(y, [&](int64_t i, auto at) { return load(decay[i], at) * load(x[i], at); });
    return y;
  }

  const float* to_end() const { return decay[decay.rows - 1]; }
  float whole_decay() const { return from_start[decay.rows - 1]; }

  /// Writes the state after the chunk, which may replace the one before it. This uses up U.
  void advance(Matrix next, Matrix state, const Keys& keys) const {
    scale_all(next, state, whole_decay());
    scale_rows(u, u, to_end());
    add_product(next, keys.columns, u);
  }

  PerToken beta, from_start;
  Matrix decay, solver;
  Matrix residual;  // V - from_start * KS.
  Matrix u;
};

/// One key head of one row, and the memory of the thread that works on it.
struct Group {
  int64_t first_member() const { return head * in.group_size(); }
  int64_t members_end() const { return first_member() + in.group_size(); }
  Matrix no_state() const { return Matrix::zeros(in.key_size, in.value_size); }
  Matrix state(int64_t member, int64_t slot = 0) const {
    const int64_t stride = delta_stride(in.value_size);
    return {states + (slot * in.group_size() + member - first_member()) * in.key_size * stride, in.key_size,
            in.value_size, stride};
  }

  const Inputs& in;
  int64_t row, head;
  float* states;
  Arena arena;
};

template <class Body>
void for_groups(const Context& context, const DeltaScratch& each, const Body& body) {
  const Scratch<float> scratch(context.device, each.bytes(context) / kFloatBytes);
  context.parallel(each.items(), each.cost(), [&](Share share) {
    float* own = scratch.data() + share.worker * each.floats();
    const Arena arena(own + each.all_state_floats(), own + each.floats());
    for (int64_t item = share.begin; item < share.end; ++item) {
      body(Group{each.in, item / each.in.key_heads, item % each.in.key_heads, own, arena});
    }
  });
}

inline void forward(const call::DeltaRule& call, const Group& group, const DeltaChunk& chunk) {
  const Inputs& in = call.in;
  Arena shared = group.arena;
  const Keys keys(shared, in, chunk, group.head);
  const Queries queries(shared, in, chunk, group.head, keys);
  for (int64_t head = group.first_member(); head < group.members_end(); ++head) {
    Arena arena = shared;
    float* carried = call.state != nullptr ? call.state + in.state_at(group.row, head) : nullptr;
    if (chunk.first && carried != nullptr) read_rows(group.state(head), {carried}, in.value_size);
    const Matrix state = chunk.first && carried == nullptr ? group.no_state() : group.state(head);
    const Update update(arena, in, chunk, head, keys, state);

    const Matrix y = arena.product(queries.q.rows, state);
    scale_rows(y, y, update.from_start.data());
    add_product(y, update.decayed(arena.take(chunk.size, chunk.size), queries.scores), update.u);
    write_rows(call.y + in.output_at(chunk.token, head), in.value_width(), y);

    if (!chunk.last || carried != nullptr) update.advance(group.state(head), state, keys);
    if (chunk.last && carried != nullptr) write_rows({carried}, in.value_size, group.state(head));
  }
}

/// Two passes over the rows of a state: the first reads it with the query and the key, and the second updates it.
inline void step(const call::DeltaRuleStep& call, const Group& group) {
  const Inputs& in = call.in;
  Arena arena = group.arena;
  const Directions q(arena, in, in.query_at(group.row, group.head), 1, in.query_length());
  const Directions k(arena, in, in.key_at(group.row, group.head), 1, 1);
  const float score = dot_product({q.rows[0]}, {k.rows[0]}, in.key_size);
  const Matrix both{q.rows.data, 2, in.key_size, k.rows.data - q.rows.data};
  const Matrix read = arena.take(2, in.value_size);
  float* u = read[1];
  for (int64_t head = group.first_member(); head < group.members_end(); ++head) {
    const Matrix state{call.state + in.state_at(group.row, head), in.key_size, in.value_size, in.value_size};
    const Floats decay = exp(Floats(in.log_decay[in.gate_at(group.row, head)]));
    const float beta = in.beta[in.gate_at(group.row, head)];
    multiply(read, both, state, false);
    for_vectors(0, in.value_size, [&](auto at) {
      const Floats update = (load(in.qkv + in.value_at(group.row, head), at) - decay * load(read[1], at)) * beta;
      store(u, at, update);
      store(call.y + in.output_at(group.row, head), at, fma(update, score, decay * load(read[0], at)));
    });
    assign(state, [&](int64_t i, auto at) { return fma(load(u, at), k.rows[0][i], decay * load(state[i], at)); });
  }
}

#include "kernels/delta_rule/cpu_backward-inl.h"

}  // namespace delta

inline void run(const Context& context, const call::DeltaRule& call) {
  delta::for_groups(context, DeltaScratch::forward(call.in), [&](const delta::Group& group) {
    for (call::DeltaChunk chunk{}; chunk.end() < call.in.sequences.length;) {
      chunk = call.in.chunk_of(group.row, chunk.end());
      delta::forward(call, group, chunk);
    }
  });
}

inline void run(const Context& context, const call::DeltaRuleStep& call) {
  delta::for_groups(context, DeltaScratch::step(call.in), [&](const delta::Group& group) { delta::step(call, group); });
}

inline void run(const Context& context, const call::DeltaRuleBackward& call) {
  delta::for_groups(context, DeltaScratch::backward(call.in), [&](const delta::Group& group) {
    call::DeltaChunk chunk{};
    while (chunk.end() < call.in.sequences.length) {
      chunk = call.in.chunk_of(group.row, chunk.end());
      if (!chunk.last) delta::keep_next_states(group, chunk);
    }
    for (int64_t end = chunk.end(); end > 0; end = chunk.index) {
      chunk = call.in.chunk_of(group.row, end - 1);
      delta::ChunkBackward(call, group, chunk).run();
    }
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
