#include <barrier>
#include <thread>

#include "support/matrix.hpp"
#include "support/process.hpp"
#include "tilewright/runtime/openmp_executor.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright::test {
namespace {

bool runs_each_once(Executor& executor, int count) {
  std::vector<int> runs(static_cast<std::size_t>(count));
  executor.run(count, [&](int task) { ++runs[static_cast<std::size_t>(task)]; });
  return std::count(runs.begin(), runs.end(), 1) == count;
}

/// It would hang if the tasks did not all run at once.
void meet(Executor& executor, int count) {
  std::barrier everyone(count);
  executor.run(count, [&](int /*task*/) { everyone.arrive_and_wait(); });
}

class EveryExecutor : public ::testing::TestWithParam<std::string> {
 protected:
  Executor& executor() {
    if (GetParam() == "serial") return serial_;
    if (GetParam() == "openmp") return openmp_;
    return GetParam() == "pool" ? pool_ : crowd_;
  }

 private:
  SerialExecutor serial_;
  OpenMpExecutor openmp_;
  ThreadPool pool_{2};
  ThreadPool crowd_{8 * allowed_cpus()};
};

INSTANTIATE_TEST_SUITE_P(Runtime, EveryExecutor,
                         ::testing::Values("serial", "openmp", "pool", "more_threads_than_cores"),
                         [](const auto& test) { return test.param; });

TEST_P(EveryExecutor, RunsEachTaskOnce) {
  for (int call = 0; call < 500; ++call) ASSERT_TRUE(runs_each_once(executor(), call % 37));
}

TEST_P(EveryExecutor, TakesCallsFromInsideATask) {
  std::atomic<int> right{0};
  executor().run(4, [&](int /*task*/) { right += runs_each_once(executor(), 5) ? 1 : 0; });
  EXPECT_EQ(right, 4);
}

TEST_P(EveryExecutor, TakesSeveralCallersAtOnce) {
  std::atomic<int> right{0};
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int call = 0; call < 50; ++call) right += runs_each_once(executor(), 7) ? 1 : 0;
    });
  }
  callers.clear();
  EXPECT_EQ(right, 200);
}

TEST_P(EveryExecutor, PassesOnAnExceptionAndStillWorks) {
  const auto failing = [](int task) {
    if (task == 3) throw std::runtime_error("a task failed");
  };
  EXPECT_THROW(executor().run(6, failing), std::runtime_error);
  EXPECT_TRUE(runs_each_once(executor(), 6));
}

TEST_P(EveryExecutor, WorksOnBothSidesOfAFork) {
  ASSERT_TRUE(runs_each_once(executor(), 8));
  EXPECT_TRUE(holds_in_child([&] { return runs_each_once(executor(), 8); }));
  EXPECT_TRUE(runs_each_once(executor(), 8));
}

TEST(ThreadPool, HasAsManyThreadsAsItSays) {
  ThreadPool pool(3);
  meet(pool, 3);
  pool.resize(5);
  EXPECT_EQ(pool.concurrency(), 5);
  meet(pool, 5);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // They fall asleep.
  meet(pool, 5);
}

TEST(ThreadPool, HasThreadsAgainInAChildForkedDuringACall) {
  ThreadPool pool(2);
  const std::jthread caller([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) runs_each_once(pool, 4);
  });
  for (int trial = 0; trial < 10; ++trial) {
    EXPECT_TRUE(holds_in_child([&] { return meet(pool, 2), true; }));
  }
}

TEST(OpenMpExecutor, UsesTheHostsTeamButNotInsideAParallelRegion) {
  OpenMpExecutor executor;
  omp_set_num_threads(3);
  EXPECT_EQ(executor.concurrency(), 3);
  meet(executor, 3);
  std::atomic<int> total{0};
#pragma omp parallel num_threads(2)
  total += executor.concurrency();
  EXPECT_EQ(total, 2);
}

TEST(DefaultPool, RefusesACountOutOfRange) {
  const int before = *get_num_threads();
  EXPECT_TRUE(fails_with(set_num_threads(0), "is 0; it must be from 1"));
  EXPECT_EQ(*get_num_threads(), before);
}

}  // namespace
}  // namespace tilewright::test
