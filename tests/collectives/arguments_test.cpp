#include "collectives/threads.h"
#include "tests/support/expect.h"

namespace fsdp::test {
namespace {

TEST(HostArguments, AreRefusedWithoutHarmToTheCommunicator) {
  run_on_threads(2, [](Communicator& group) {
    std::vector<float> floats(8, 1);
    std::vector<int32_t> ints(8);
    const Tensor all = Tensor::borrow(floats);
    const Tensor pair = all.slice(0, 2);
    const Tensor four = all.slice(4, 4);
    const Tensor integers = Tensor::borrow(ints);
    const int peer = 1 - group.rank();

    EXPECT_TRUE(fails_with([&] { group.all_gather(all, pair); }, {"2 x fp32", "2 ranks", "8 x fp32"}));
    EXPECT_TRUE(fails_with([&] { group.all_gather(integers, four); }, {"all_gather", "int32"}));
    EXPECT_TRUE(fails_with([&] { group.all_gather(all, all.slice(4 * peer, 4)); }, {"in place"}));
    EXPECT_TRUE(fails_with([&] { group.reduce_scatter(four, integers); }, {"not int32 into fp32"}));
    EXPECT_TRUE(fails_with([&] { group.reduce_scatter(four, pair); }, {"2 elements into 2 shards of 4"}));
    EXPECT_TRUE(fails_with([&] { group.reduce_scatter(four, all); }, {"reduce_scatter", "in place"}));
    EXPECT_TRUE(fails_with([&] { group.all_reduce(Tensor::borrow(ints.data(), 1, DType::kBool)); }, {"bool"}));
    EXPECT_TRUE(fails_with([&] { group.broadcast(all, 2); }, {"rank 2", "group of 2"}));
    EXPECT_TRUE(fails_with([&] { group.send(all, 2); }, {"rank 2", "group of 2"}));
    EXPECT_TRUE(fails_with([&] { group.send(all, group.rank()); }, {"itself"}));
    EXPECT_TRUE(fails_with([&] { group.send_receive(all, peer, four, peer); }, {"in place"}));
    EXPECT_TRUE(fails_with([&] { group.split(-2, 0); }, {"color -2"}));
    EXPECT_TRUE(fails_with([&] { group.all_reduce({}); }, {"undefined"}));
    const Tensor on_device(std::make_shared<Storage>(Space::kDevice, 4), {1}, DType::kFloat32);
    EXPECT_TRUE(fails_with([&] { group.all_reduce(on_device); }, {"host memory", "on the device"}));

    group.all_reduce(all).wait();
    EXPECT_EQ(floats, std::vector<float>(8, 2));
  });
}

TEST(HostArguments, NeedARankAndATimeout) {
  EXPECT_TRUE(fails_with([] { run_on_threads(0, [](Communicator&) {}); }, {"at least one rank"}));
  EXPECT_TRUE(fails_with([] { make_single_rank({.timeout = std::chrono::seconds(0)}); }, {"timeout"}));
}

}  // namespace
}  // namespace fsdp::test
