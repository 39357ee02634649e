// Random numbers as functions of a key and a position. scalar.h says how this file is included.

/// 64 bits in each lane.
struct WordPair {
  Words low;
  Words high;
};

template <int kRotation, int... kLater>
FSDP_LANE_FUNCTION void mix(WordPair& x) {
  x.low = x.low + x.high;
  x.high = rotate_left<kRotation>(x.high) ^ x.low;
  if constexpr (sizeof...(kLater) > 0) mix<kLater...>(x);
}

FSDP_LANE_FUNCTION void inject(WordPair& x, uint32_t low, uint32_t high) { x = {x.low + low, x.high + high}; }

/// Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). Unlike Philox it needs no wide product, so
/// every vector unit runs it at full width.
FSDP_LANE_FUNCTION WordPair threefry(uint64_t key, WordPair x) {
  const auto k0 = static_cast<uint32_t>(key);
  const auto k1 = static_cast<uint32_t>(key >> 32);
  const uint32_t k2 = k0 ^ k1 ^ 0x1bd11bdaU;
  inject(x, k0, k1);
  mix<13, 15, 26, 6>(x);
  inject(x, k1, k2 + 1);
  mix<17, 29, 16, 24>(x);
  inject(x, k2, k0 + 2);
  mix<13, 15, 26, 6>(x);
  inject(x, k0, k1 + 3);
  mix<17, 29, 16, 24>(x);
  inject(x, k1, k2 + 4);
  mix<13, 15, 26, 6>(x);
  inject(x, k2, k0 + 5);
  return x;
}

/// The result is uniform in (0, 1), and exact: the midpoints of 2^23 equal steps.
FSDP_LANE_FUNCTION Floats to_unit(Words bits) { return (to_floats(shift_right<9>(bits)) + 0.5f) * 0x1p-23f; }

/// The element of a random sequence at the 64-bit `index`.
FSDP_LANE_FUNCTION Floats random_element(const Random& random, WordPair index) {
  const WordPair bits = threefry(random.key, index);
  const Floats centred = fma(to_unit(bits.low), 2.0f, -1.0f);
  if (random.distribution == Random::Distribution::kUniform) return centred * random.scale;
  // Box and Muller's transform. The radius takes 31 bits, which lets the tails reach 6.6 deviations.
  const Floats radius = sqrt(log((to_floats(shift_right<1>(bits.high)) + 0.5f) * 0x1p-31f) * -2.0f);
  return radius * cos(centred * 3.14159265f) * random.scale;
}

/// What dropout multiplies an element by: 0, or 1 / (1 - probability). `row` does not include mask.first_row.
FSDP_LANE_FUNCTION Floats dropout_factor(const DropoutMask& mask, int64_t row, Words column) {
  const auto position = static_cast<uint64_t>(mask.first_row + row);
  // The counter has room for 32 bits of the row. The rest go into the key, so that masks never repeat.
  const WordPair bits = threefry(mask.key ^ (position >> 32), {column, static_cast<uint32_t>(position)});
  return select(to_unit(bits.low) < mask.probability, 0.0f, 1 / (1 - mask.probability));
}
