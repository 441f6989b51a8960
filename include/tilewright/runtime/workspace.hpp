#pragma once

#include <array>
#include <span>
#include <utility>

#include "tilewright/runtime/buffer.hpp"

namespace tilewright::detail {

/// A workspace of up to this size is on the caller's stack.
inline constexpr Index stack_workspace_bytes = Index{64} << 10;

/// Each calling thread keeps its largest workspace for each Purpose. Null once the thread's objects
/// are being destroyed, as their destructors may still call an operator.
template <class Purpose>
Buffer* kept_workspace() {
  thread_local bool destroyed = false;
  struct Kept {
    Buffer buffer;
    ~Kept() { destroyed = true; }
  };
  if (destroyed) return nullptr;
  thread_local Kept kept;
  return &kept.buffer;
}

template <class Function>
[[gnu::noinline]] void with_stack_workspace(const Function& function) {
  alignas(cache_line_bytes) std::array<std::byte, stack_workspace_bytes> workspace;
  function(workspace.data());
}

/// Calls `function` with `bytes` of the thread's kept memory. It allocates only when the thread
/// needs more than it has before.
template <class Purpose, class Function>
Status with_kept_workspace(Index bytes, const Function& function) {
  // The buffer is moved out, so that a call from inside `function` gets different memory.
  Buffer* const kept = kept_workspace<Purpose>();
  Buffer workspace = kept != nullptr ? std::move(*kept) : Buffer();
  if (workspace.size() < bytes) {
    workspace = Buffer();
    const Index granule = bytes > stack_workspace_bytes ? huge_page_bytes : stack_workspace_bytes;
    Result<Buffer> larger = Buffer::allocate(round_up(bytes, granule), "the workspace");
    if (!larger.ok()) return larger.status();
    workspace = std::move(*larger);
  }
  function(workspace.data());
  if (kept != nullptr) *kept = std::move(workspace);
  return {};
}

/// Calls `function` with `bytes` of scratch memory, aligned to a cache line.
template <class Function>
Status with_workspace(Index bytes, const Function& function) {
  if (bytes > stack_workspace_bytes) return with_kept_workspace<void>(bytes, function);
  with_stack_workspace(function);
  return {};
}

/// Calls `function` with a span of `count` uninitialised T, and returns its status.
template <class T, class Function>
Status with_table(Index count, const Function& function) {
  static_assert(std::is_trivially_destructible_v<T>);
  Status status;
  TILEWRIGHT_TRY(with_kept_workspace<T>(count * bytes_of<T>, [&](std::byte* memory) {
    status = function(std::span(reinterpret_cast<T*>(memory), static_cast<std::size_t>(count)));
  }));
  return status;
}

}  // namespace tilewright::detail
