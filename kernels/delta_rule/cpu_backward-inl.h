// The backward pass of the delta rule, as a part of cpu-inl.h. The state before a chunk lies in the slot of the chunk's
// window. No chunk of the first window has one, so that slot holds the state's gradient.

inline Matrix state_before(const Group& group, const DeltaChunk& chunk, int64_t head) {
  return chunk.first ? group.no_state() : group.state(head, chunk.index / kDeltaChunk);
}

inline void keep_next_states(const Group& group, const DeltaChunk& chunk) {
  Arena shared = group.arena;
  const Keys keys(shared, group.in, chunk, group.head);
  for (int64_t head = group.first_member(); head < group.members_end(); ++head) {
    Arena arena = shared;
    const Matrix state = state_before(group, chunk, head);
    Update(arena, group.in, chunk, head, keys, state)
        .advance(group.state(head, chunk.end() / kDeltaChunk), state, keys);
  }
}

/// The gradients of the logarithms of one value head's decays.
struct DecayGradients {
  /// Gives each token the sum of the terms that span it.
  void write(float* dlog_decay, int64_t stride) {
    float later_starts = whole;
    for (int64_t i = pairs.rows - 1; i >= 0; --i) {
      // From here on, to_end[j] has all that token j passes to token i or beyond.
      later_starts += from_start[i];
      const float spanning = sum_over(i, [&](auto at) {
        const Floats passed = load(to_end.data(), at) + load(pairs[i], at);
        store(to_end.data(), at, passed);
        return passed;
      });
      dlog_decay[i * stride] = later_starts + spanning;
    }
  }

  Matrix pairs;  // Only those below the diagonal count.
  PerToken from_start{}, to_end{};
  float whole = 0;
};

/// One chunk of one group. Products with a state's transpose are taken transposed, since the other factor is smaller.
class ChunkBackward {
 public:
  ChunkBackward(const call::DeltaRuleBackward& arguments, const Group& group, const DeltaChunk& chunk)
      : call_(arguments), in_(call_.in), group_(group), chunk_(chunk) {}

  void run() {
    for (int64_t head = group_.first_member(); head < group_.members_end(); ++head) run_value_head(head, shared_);

    const Matrix &q = queries_.q.rows, &k = keys_.k.rows;
    const Matrix dq = shared_.transpose(dq_columns_), dk = shared_.transpose(dk_columns_);
    add_product(dq, dscores_, k);
    add_product(dk, dscores_.transposed(), q);
    const Matrix symmetric = shared_.transpose(doverlaps_);
    assign(symmetric, [&](int64_t i, auto at) { return load(symmetric[i], at) + load(doverlaps_[i], at); });
    add_product(dk, symmetric, k);
    queries_.q.backward(dq);
    keys_.k.backward(dk);
    write_rows(call_.dqkv + in_.query_at(chunk_.token, group_.head), in_.qkv_width(), dq);
    write_rows(call_.dqkv + in_.key_at(chunk_.token, group_.head), in_.qkv_width(), dk);
  }

 private:
  void run_value_head(int64_t head, Arena arena) {
    const int64_t size = chunk_.size, gate = in_.gate_at(chunk_.token, head);
    const Matrix state = state_before(group_, chunk_, head);
    const Matrix dnext = chunk_.last ? group_.no_state() : group_.state(head);
    const Update update(arena, in_, chunk_, head, keys_, state);
    const Matrix dy = arena.take(size, in_.value_size);
    read_rows(dy, call_.dy + in_.output_at(chunk_.token, head), in_.value_width());

    const Matrix du = arena.product(keys_.k.rows, dnext);
    scale_rows(du, du, update.to_end());
    add_product(du, update.decayed(arena.take(size, size), queries_.scores).transposed(), dy);
    const Matrix dv = arena.product(update.solver.transposed(), du);  // It still lacks the factor beta.
    const Matrix u_columns = arena.transpose(update.u);
    DecayGradients ddecay{.pairs = through_pairs(arena, update, dy, dv, u_columns, call_.dbeta + gate)};
    scale_rows(dv, dv, update.beta.data());
    write_rows(call_.dqkv + in_.value_at(chunk_.token, head), in_.qkv_width(), dv);

    if (!chunk_.last) {
      const Matrix dk = arena.product(dnext, u_columns);
      assign(dk, [&](int64_t i, auto at) { return load(dk[i], at) * load(update.to_end(), at); });
      collect(dk_columns_, ddecay.to_end, dk, keys_.columns);
    }
    if (!chunk_.first) through_state(arena, update, dy, dv, head, ddecay);
    ddecay.write(call_.dlog_decay + gate, in_.value_heads);
  }

  /// Goes back through the scores and the solver. Writes the gradient of beta, and returns DecayGradients::pairs.
  Matrix through_pairs(Arena& arena, const Update& update, Matrix dy, Matrix dv, Matrix u_columns, float* dbeta) {
    const Matrix pairs = arena.product(dy, u_columns), dsystem = arena.product(dv, u_columns);
    for (int64_t i = 0; i < chunk_.size; ++i) {
      const float predicted = sum_over(chunk_.size, [&](auto at) {
        const Floats decay = load(update.decay[i], at), overlap = load(keys_.overlaps[i], at);
        const Floats dscore = load(pairs[i], at) * decay;
        const Floats dprediction = select(before(at, i), load(dsystem[i], at) * decay, 0.0f);
        const Floats doverlap = dprediction * -update.beta[i];
        store(dscores_[i], at, load(dscores_[i], at) + dscore);
        store(doverlaps_[i], at, load(doverlaps_[i], at) + doverlap);
        store(pairs[i], at, fma(dscore, load(queries_.scores[i], at), doverlap * overlap));
        return dprediction * overlap;
      });
      dbeta[i * in_.value_heads] = dot_product({dv[i]}, {update.residual[i]}, in_.value_size) - predicted;
    }
    return pairs;
  }

  /// Goes back through QS, KS and the decay of S, and leaves the gradient of S. This uses up dy and dv.
  void through_state(Arena arena, const Update& update, Matrix dy, Matrix dv, int64_t head, DecayGradients& ddecay) {
    const Matrix state = state_before(group_, chunk_, head), dstate = group_.state(head);
    scale_rows(dy, dy, update.from_start.data());
    assign(dv, [&](int64_t i, auto at) { return load(dv[i], at) * -update.from_start[i]; });
    Arena other = arena;
    collect(dq_columns_, ddecay.from_start, arena.product(state, arena.transpose(dy)), q_columns_);
    collect(dk_columns_, ddecay.from_start, other.product(state, other.transpose(dv)), keys_.columns);

    scale_all(dstate, chunk_.last ? group_.no_state() : dstate, update.whole_decay());
    for (int64_t row = 0; row < state.rows; ++row)
      ddecay.whole += dot_product({state[row]}, {dstate[row]}, state.columns);
    add_product(dstate, q_columns_, dy);
    add_product(dstate, keys_.columns, dv);
  }

  /// Adds a term to the gradient of the columns x. The term is linear in a decay, whose logarithm so gets term . x.
  static HWY_NOINLINE void collect(Matrix dx, PerToken& ddecay, Matrix term, Matrix x) {
    for_vectors(0, x.columns, [&](auto at) {
      Floats sum = 0.0f;
      for (int64_t row = 0; row < x.rows; ++row) {
        sum = fma(load(term[row], at), load(x[row], at), sum);
        store(dx[row], at, load(dx[row], at) + load(term[row], at));
      }
      store(ddecay.data(), at, load(ddecay.data(), at) + sum);
    });
  }

  const call::DeltaRuleBackward& call_;
  const Inputs& in_;
  const Group& group_;
  const DeltaChunk chunk_;
  Arena shared_ = group_.arena;
  const Keys keys_{shared_, in_, chunk_, group_.head};
  const Queries queries_{shared_, in_, chunk_, group_.head, keys_};
  const Matrix q_columns_ = shared_.transpose(queries_.q.rows);
  // The value heads add to these in turn.
  const Matrix dq_columns_ = shared_.zeros(in_.key_size, chunk_.size);
  const Matrix dk_columns_ = shared_.zeros(in_.key_size, chunk_.size);
  const Matrix dscores_ = shared_.zeros(chunk_.size, chunk_.size);
  const Matrix doverlaps_ = shared_.zeros(chunk_.size, chunk_.size);
};
