#include "support/allocations.hpp"

#include <atomic>
#include <thread>

namespace {

std::atomic<std::int64_t> allocation_count{0};
std::atomic<std::int64_t> failing_allocation{-1};

bool allocation_fails() { return allocation_count++ == failing_allocation; }

}  // namespace

// NOLINTBEGIN(*-reserved-identifier,*-identifier-naming)
extern "C" {
decltype(mmap) __real_mmap;
void* __real__Znwm(std::size_t bytes);

void* __wrap_mmap(void* address, std::size_t bytes, int access, int flags, int file, off_t offset) {
  return allocation_fails() ? MAP_FAILED : __real_mmap(address, bytes, access, flags, file, offset);
}

void* __wrap__Znwm(std::size_t bytes) {
  if (allocation_fails()) throw std::bad_alloc();
  return __real__Znwm(bytes);
}
}
// NOLINTEND(*-reserved-identifier,*-identifier-naming)

namespace tilewright::test {

Index allocations_so_far() { return allocation_count; }

Index with_each_allocation_failing(const std::function<Status()>& call,
                                   const std::function<void(const Status&)>& check) {
  for (Index failures = 0;; ++failures) {
    Status status;
    bool reached = false;
    std::thread without_a_workspace_yet([&] {
      failing_allocation = allocation_count + failures;
      try {
        status = call();
      } catch (const std::bad_alloc&) {
        status = invalid_value("std::bad_alloc was thrown");
      }
      reached = allocation_count > failing_allocation.exchange(-1);
    });
    without_a_workspace_yet.join();
    check(status);
    if (!reached) return failures;
  }
}

}  // namespace tilewright::test
