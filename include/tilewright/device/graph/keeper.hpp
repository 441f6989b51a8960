#pragma once

#include <algorithm>
#include <memory_resource>
#include <span>
#include <utility>
#include <vector>

#include "tilewright/core/index.hpp"

namespace tilewright::detail {

/// Owns objects of any types, which never move. Those made one after another lie side by side, so
/// that one run of prefetches fetches all that a node needs.
class Keeper {
 public:
  Keeper() = default;
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper() { truncate(0); }

  template <class T, class... Arguments>
  T& make(Arguments&&... arguments) {
    void* const place = memory_.allocate(sizeof(T), alignof(T));
    objects_.push_back({nullptr, nullptr});
    T* const object = new (place) T(std::forward<Arguments>(arguments)...);
    objects_.back() = {object, &type_of<T>};

    const auto* const first = static_cast<const std::byte*>(place);
    const std::byte* const end = latest_.data() + latest_.size();
    const bool follows = !latest_.empty() && first >= end && first <= end + cache_line_bytes;
    latest_ = {follows ? latest_.data() : first, first + sizeof(T)};
    return *object;
  }

  /// Returns the latest T that `matches`, or null.
  template <class T>
  T* find(const auto& matches) const {
    const auto found = std::find_if(objects_.rbegin(), objects_.rend(), [&](const Object& kept) {
      return kept.type == &type_of<T> && matches(*static_cast<T*>(kept.object));
    });
    return found != objects_.rend() ? static_cast<T*>(found->object) : nullptr;
  }

  /// Returns the memory of the objects that have been made since the last call, or its last part.
  std::span<const std::byte> take_latest() {
    constexpr std::size_t most_bytes = 8 << 10;
    const std::size_t bytes = std::min(latest_.size(), most_bytes);
    return std::exchange(latest_, {}).last(bytes);
  }

  std::size_t size() const { return objects_.size(); }

  /// Destroys all but the first `count` objects, the latest first.
  void truncate(std::size_t count) {
    for (; objects_.size() > count; objects_.pop_back()) {
      if (objects_.back().type != nullptr) objects_.back().type->destroy(objects_.back().object);
    }
  }

 private:
  struct Type {
    void (*destroy)(void*);
  };

  /// It is not constant, so that a linker cannot merge those of two types.
  template <class T>
  static inline constinit Type type_of{[](void* object) { static_cast<T*>(object)->~T(); }};

  struct Object {
    void* object;
    const Type* type;
  };

  std::pmr::monotonic_buffer_resource memory_;
  std::vector<Object> objects_;
  std::span<const std::byte> latest_;
};

}  // namespace tilewright::detail
