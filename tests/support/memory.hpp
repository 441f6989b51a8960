#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <memory>
#include <stdexcept>

#include "tilewright/core/index.hpp"

namespace tilewright::test {

enum class Against : std::uint8_t { end, start };

/// Bytes between two pages that fault, and touching one of them. Pages cost nothing until used.
class GuardedMemory {
 public:
  explicit GuardedMemory(Index bytes, Against against = Against::end) {
    const Index page = sysconf(_SC_PAGESIZE);
    const Index inside = round_up(bytes, page);
    const auto length = static_cast<std::size_t>(inside + 2 * page);
    void* mapping =
        mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) throw std::runtime_error("could not map test memory");
    if (bytes > (1 << 30)) madvise(mapping, length, MADV_NOHUGEPAGE);  // It is used sparsely.
    mapping_.reset(mapping, [length](void* address) { munmap(address, length); });
    data_ = static_cast<std::byte*>(mapping) + page;
    if (inside > 0 &&
        mprotect(data_, static_cast<std::size_t>(inside), PROT_READ | PROT_WRITE) != 0) {
      throw std::runtime_error("could not open test memory");
    }
    if (against == Against::end) data_ += inside - bytes;
  }

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }

 private:
  std::shared_ptr<void> mapping_;
  std::byte* data_;
};

}  // namespace tilewright::test
