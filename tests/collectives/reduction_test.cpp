#include <algorithm>
#include <array>
#include <limits>

#include "tests/collectives/data.h"
#include "tests/collectives/jobs.h"

namespace fsdp::test {
namespace {

constexpr DType kFloat32 = DType::kFloat32;
constexpr std::array kComputeTypes{kFloat32, DType::kBFloat16, DType::kFloat16};
constexpr std::array kReducibleTypes{kFloat32,      DType::kBFloat16, DType::kFloat16, DType::kFloat64,
                                     DType::kInt64, DType::kInt32,    DType::kUInt8};

/// Enough to be reduced in shares, which are then unequal.
int64_t over_a_chunk(const Rank& rank, DType dtype) { return chunk_bytes(rank.size()) / size_of(dtype) + 3; }

void check_reduce_scatter(const Rank& rank, int64_t count, DType dtype, const ReduceScatterOptions& options = {}) {
  const Values before = sequence(100 + rank.index(), 0, count);
  const Tensor shard = put(rank, before);
  const Tensor full = put(rank, sequence(rank.index(), 0, count * rank.size(), dtype), dtype);
  after_compute(rank).reduce_scatter(shard, full, options).wait();
  const Values expected =
      add_ranks(options.add ? before : Values(count), rank.size(), rank.index() * count, dtype, options.factor);
  EXPECT_TRUE(identical(get(rank, shard), expected)) << to_string(dtype);
}

Values all_reduce(const Rank& rank, const Values& values, DType dtype, Reduction reduction) {
  const Tensor tensor = put(rank, values, dtype);
  after_compute(rank).all_reduce(tensor, reduction).wait();
  return get(rank, tensor);
}

void check_sum(const Rank& rank, int64_t count, DType dtype) {
  Values expected = add_ranks(Values(count), rank.size(), 0, dtype);
  if (is_compute_type(dtype)) {
    for (double& sum : expected) sum = round_to(dtype, sum);
  }
  const Values actual = all_reduce(rank, sequence(rank.index(), 0, count, dtype), dtype, Reduction::kSum);
  EXPECT_TRUE(identical(actual, expected)) << to_string(dtype);
}

void check_maximum(const Rank& rank, int64_t count, DType dtype) {
  Values expected = sequence(0, 0, count, dtype);
  for (int peer = 1; peer < rank.size(); ++peer) {
    std::ranges::transform(expected, sequence(peer, 0, count, dtype), expected.begin(), std::ranges::max);
  }
  const Values actual = all_reduce(rank, sequence(rank.index(), 0, count, dtype), dtype, Reduction::kMax);
  EXPECT_TRUE(identical(actual, expected)) << to_string(dtype);
}

TEST(ReduceScatter, SumsShardsOfAnySizeInRankOrder) {
  on_each_job([](const Rank& rank) {
    for (const int64_t count : awkward_counts(rank.size())) check_reduce_scatter(rank, count, kFloat32);
  });
}

/// Whole numbers have the same sum in any order. Only the "mixed" transport has hosts, of two, two and one ranks.
TEST(SumsByHosts, AddEachRanksPartOnce) {
  on_each_job([](const Rank& rank) {
    const std::unique_ptr<Communicator> group = rank.communicator.duplicate();
    group->sum_by_hosts();
    const auto whole_numbers = [](int64_t first, int64_t count, double factor, double offset = 0) {
      Values values(count);
      for (double& value : values) value = static_cast<double>(first++ % 7) * factor + offset;
      return values;
    };
    const double all = rank.size() * (rank.size() + 1) / 2.0;
    for (const int64_t count : {0, 1, 1000, (1 << 18) + 5}) {
      const DType dtype = count == 1000 ? kFloat32 : DType::kBFloat16;
      const Tensor shard = put(rank, Values(count, 3));
      const Tensor full = put(rank, whole_numbers(0, count * rank.size(), rank.index() + 1), dtype);
      after_compute(rank, *group).reduce_scatter(shard, full, {.factor = 0.5, .add = true}).wait();
      EXPECT_TRUE(identical(get(rank, shard), whole_numbers(rank.index() * count, count, all / 2, 3))) << count;
    }
    // The last rank's share ends a slice before the others' do.
    const int64_t count = ((int64_t{1} << 18) + 1) * rank.size() - 2;
    const Tensor values = put(rank, whole_numbers(0, count, rank.index() + 1));
    after_compute(rank, *group).all_reduce(values).wait();
    EXPECT_TRUE(identical(get(rank, values), whole_numbers(0, count, all)));
  });
}

TEST(ReduceScatter, ScalesEachContributionAndAddsItInFp32) {
  on_each_job([](const Rank& rank) {
    for (const DType dtype : kComputeTypes) {
      check_reduce_scatter(rank, 37, dtype, {.factor = 1.0F / 3});
      check_reduce_scatter(rank, over_a_chunk(rank, dtype), dtype, {.factor = 1.0F / 3, .add = true});
    }
  });
}

TEST(ReduceScatter, StartsFromPositiveZeroWithoutReadingTheShard) {
  on_each_job([](const Rank& rank) {
    const Tensor shard = put(rank, {std::numeric_limits<double>::quiet_NaN()});
    const Tensor full = put(rank, Values(rank.size(), -0.0));
    after_compute(rank).reduce_scatter(shard, full).wait();
    EXPECT_TRUE(identical(get(rank, shard), {+0.0}));
  });
}

TEST(AllReduce, SumsAnySizeInRankOrder) {
  on_each_job([](const Rank& rank) {
    for (const int64_t count : awkward_counts(rank.size())) check_sum(rank, count, kFloat32);
  });
}

TEST(AllReduce, SumsEveryDTypeAndRoundsHalvesOnce) {
  on_each_job([](const Rank& rank) {
    for (const DType dtype : kReducibleTypes) {
      for (const int64_t count : {int64_t{37}, over_a_chunk(rank, dtype)}) check_sum(rank, count, dtype);
    }
  });
}

TEST(AllReduce, FindsTheMaximumInEveryDType) {
  on_each_job([](const Rank& rank) {
    for (const DType dtype : kReducibleTypes) check_maximum(rank, 37, dtype);
    check_maximum(rank, over_a_chunk(rank, DType::kBFloat16), DType::kBFloat16);
  });
}

TEST(AllReduce, TakesANaNOnAnyRankAsTheMaximum) {
  on_each_job([](const Rank& rank) {
    constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
    Values values(rank.size() + 1, -1 - rank.index());
    values[rank.index()] = kNan;
    Values expected(rank.size(), kNan);
    expected.push_back(-1);
    for (const DType dtype : {kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64}) {
      EXPECT_TRUE(identical(all_reduce(rank, values, dtype, Reduction::kMax), expected)) << to_string(dtype);
    }
  });
}

}  // namespace
}  // namespace fsdp::test
