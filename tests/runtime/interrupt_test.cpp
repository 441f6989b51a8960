#include "tilewright/core/interrupt.hpp"

#include <gtest/gtest.h>

#include "tilewright/runtime/thread_pool.hpp"

namespace {

TEST(Interrupt, ReachesAHelperWhileTheCallerWaitsForIt) {
  tw::ThreadPool pool(2);
  std::atomic<bool> helping{false};
  const auto endless_for_the_helper = [&](int task) {
    if (task == 0) {
      while (!helping) std::this_thread::yield();
      return;
    }
    for (helping = true;;) tw::detail::poll_interrupt();
  };
  {
    tw::detail::Interrupt interrupt([] { return true; });
    const tw::detail::InterruptScope scope(&interrupt);
    EXPECT_THROW(pool.run(2, endless_for_the_helper), tw::detail::Interrupted);
  }
  EXPECT_NO_THROW(pool.run(8, [](int /*task*/) { tw::detail::check_interrupt(); }));
}

TEST(Interrupt, AsksTheHostOnlyOnTheCallingThread) {
  tw::detail::Interrupt interrupt([] { return true; });
  EXPECT_FALSE(interrupt.is_requested());
  std::this_thread::sleep_for(tw::detail::Interrupt::period);
  std::thread([&] { EXPECT_FALSE(interrupt.is_requested()); }).join();
  EXPECT_TRUE(interrupt.is_requested());
  std::thread([&] { EXPECT_TRUE(interrupt.is_requested()); }).join();
}

}  // namespace
