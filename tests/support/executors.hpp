#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "tilewright/runtime/executor.hpp"

namespace tilewright::test {

/// Claims many threads, but runs the tasks one after another, in another order each time.
class ShuffledExecutor final : public Executor {
 public:
  explicit ShuffledExecutor(int threads) : threads_(threads) {}

  int concurrency() const override { return threads_; }

  void run(int count, TaskRef task) override {
    std::vector<int> order(static_cast<std::size_t>(count));
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), generator_);
    for (const int index : order) task(index);
  }

 private:
  int threads_;
  std::minstd_rand generator_;
};

}  // namespace tilewright::test
