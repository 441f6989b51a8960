// Every ready operator among a host program's threads.

#include <thread>

#include "cases/case.hpp"
#include "support/process.hpp"
#include "tilewright/runtime/openmp_executor.hpp"

namespace tilewright::test {
namespace {

class Host : public ::testing::TestWithParam<Operator> {
 protected:
  Host() {
    for (unsigned seed = 0; seed < 6; ++seed) {
      Draws draws(seed);
      calls_.push_back(GetParam().draw(draws));
    }
  }

  bool is_right(Executor* executor = nullptr) const {
    Draws draws(0);
    return std::ranges::all_of(calls_, [&](const auto& call) {
      const TestMatrix out = call->output(draws);
      return call->run(out, executor).ok() && call->gave(out);
    });
  }

 private:
  std::vector<std::unique_ptr<Case>> calls_;
};

INSTANTIATE_TEST_SUITE_P(Ops, Host, ::testing::ValuesIn(all_operators()),
                         [](const auto& test) { return test.param.name; });

TEST_P(Host, CallsFromSeveralThreadsAreRight) {
  std::atomic<int> right{0};
  std::vector<std::jthread> callers(6);
  for (std::jthread& caller : callers) caller = std::jthread([&] { right += is_right() ? 1 : 0; });
  callers.clear();
  EXPECT_EQ(right, 6);
}

TEST_P(Host, CallsInsideAParallelRegionAreRight) {
  OpenMpExecutor openmp;
  std::atomic<int> right{0};
#pragma omp parallel num_threads(3)
  right += is_right() && is_right(&openmp) ? 1 : 0;
  EXPECT_EQ(right, 3);
}

TEST_P(Host, CallsOnMoreThreadsThanCoresAreRight) {
  ThreadPool crowd(32);
  EXPECT_TRUE(is_right(&crowd));
}

TEST_P(Host, CallsAfterAForkAreRight) {
  ThreadPool pool(3);
  ASSERT_TRUE(is_right() && is_right(&pool));
  EXPECT_TRUE(holds_in_child([&] { return is_right() && is_right(&pool); }));
}

TEST_P(Host, ACallFromADestructorAtAThreadsEndIsRight) {
  bool right = false;
  const auto check = [&](bool* verdict) { *verdict = is_right(); };
  std::thread([&] {
    // Made before the thread's workspace, and so destroyed after it.
    thread_local const std::unique_ptr<bool, decltype(check)> at_exit(&right, check);
    EXPECT_TRUE(is_right());
  }).join();
  EXPECT_TRUE(right);
}

}  // namespace
}  // namespace tilewright::test
