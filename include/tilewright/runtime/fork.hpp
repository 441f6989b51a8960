#pragma once

#include <pthread.h>

#include <atomic>

namespace tilewright::detail {

inline std::atomic<unsigned> forks_seen{0};

// Registered when the library is loaded, so that no fork can come before it.
inline const int fork_watcher = pthread_atfork(nullptr, nullptr, [] { ++forks_seen; });

/// Zero in the process that loaded the library, and one more in each child of a fork. A child has
/// none of its parent's other threads.
inline unsigned fork_generation() { return forks_seen.load(std::memory_order_relaxed); }

}  // namespace tilewright::detail
