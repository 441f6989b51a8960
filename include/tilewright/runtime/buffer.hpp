#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright {

inline constexpr Index huge_page_bytes = Index{2} << 20;

/// Zeroed, page-aligned memory, in huge pages where the system grants them. It goes straight back
/// to the system when the buffer is destroyed.
class Buffer {
 public:
  Buffer() = default;

  /// `purpose` is for the error message.
  static Result<Buffer> allocate(Index bytes, std::string_view purpose) {
    Buffer buffer;
    if (bytes == 0) return buffer;

    // Extra pages cost only address space, and let the data begin on a huge page boundary.
    const Index alignment = bytes >= huge_page_bytes ? huge_page_bytes : 1;
    const auto length = static_cast<std::size_t>(bytes) + static_cast<std::size_t>(alignment - 1);
    void* mapping =
        mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) {
      return Status(StatusCode::out_of_memory, "could not allocate ", bytes, " bytes for ",
                    purpose);
    }
    buffer.mapping_ = Mapping(static_cast<std::byte*>(mapping), Unmap{length});
    const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(mapping));
    buffer.offset_ = round_up(address, alignment) - address;
    buffer.size_ = bytes;
#ifdef MADV_HUGEPAGE
    if (bytes >= huge_page_bytes) {
      madvise(buffer.data(), static_cast<std::size_t>(bytes), MADV_HUGEPAGE);
    }
#endif
    return buffer;
  }

  std::byte* data() const { return mapping_ ? mapping_.get() + offset_ : nullptr; }
  Index size() const { return mapping_ ? size_ : 0; }

  /// Call it before the memory is touched.
  void use_small_pages() const {
#ifdef MADV_NOHUGEPAGE
    if (size() >= huge_page_bytes)
      madvise(data(), static_cast<std::size_t>(size()), MADV_NOHUGEPAGE);
#endif
  }

  /// Takes the first `bytes` off this buffer, with the rest of their last page, as a buffer that is
  /// freed on its own. They must be fewer than the buffer has, by at least a page.
  Buffer split(Index bytes) {
    const Index taken = round_up(bytes, sysconf(_SC_PAGESIZE));
    const auto length = static_cast<std::size_t>(offset_ + taken);
    const std::size_t rest = mapping_.get_deleter().length - length;
    std::byte* const first = mapping_.release();
    Buffer front;
    front.mapping_ = Mapping(first, Unmap{length});
    front.offset_ = std::exchange(offset_, 0);
    front.size_ = bytes;
    mapping_ = Mapping(first + length, Unmap{rest});
    size_ -= taken;
    return front;
  }

 private:
  struct Unmap {
    std::size_t length;
    void operator()(std::byte* mapping) const { munmap(mapping, length); }
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  Mapping mapping_{nullptr, Unmap{0}};
  Index offset_ = 0;
  Index size_ = 0;
};

}  // namespace tilewright
