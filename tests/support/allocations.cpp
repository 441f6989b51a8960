#include "support/allocations.hpp"

#include <atomic>
#include <thread>

namespace {

std::atomic<std::int64_t> allocation_count{0};
thread_local std::int64_t allocations_to_failure = -1;

bool allocation_fails() {
  ++allocation_count;
  return allocations_to_failure-- == 0;
}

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

Status with_failing_allocation(Index number, const std::function<Status()>& call, bool& reached) {
  Status status;
  allocations_to_failure = number;
  try {
    status = call();
  } catch (const std::bad_alloc&) {
    status = invalid_value("std::bad_alloc was thrown");
  }
  reached = std::exchange(allocations_to_failure, -1) < 0;
  return status;
}

Index with_each_allocation_failing(const std::function<Status()>& call,
                                   const std::function<void(const Status&)>& check) {
  for (Index failures = 0;; ++failures) {
    Status status;
    bool reached = false;
    std::thread([&] { status = with_failing_allocation(failures, call, reached); }).join();
    check(status);
    if (!reached) return failures;
  }
}

}  // namespace tilewright::test
