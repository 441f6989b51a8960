#pragma once

#include <array>
#include <utility>

#include "tilewright/runtime/buffer.hpp"

namespace tilewright::detail {

/// A workspace of up to this size is on the caller's stack.
inline constexpr Index stack_workspace_bytes = Index{64} << 10;

/// Each calling thread keeps its largest workspace. Null once the thread's objects are being
/// destroyed, as their destructors may still call an operator.
inline Buffer* kept_workspace() {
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

/// Calls `function` with `bytes` of scratch memory, aligned to a cache line. It allocates only when
/// a thread needs more than it has before.
template <class Function>
Status with_workspace(Index bytes, const Function& function) {
  if (bytes <= stack_workspace_bytes) {
    with_stack_workspace(function);
    return {};
  }
  // Taken, not borrowed: a call from inside `function` must get other memory.
  Buffer* const kept = kept_workspace();
  Buffer workspace = kept != nullptr ? std::move(*kept) : Buffer();
  if (workspace.size() < bytes) {
    workspace = Buffer();
    Result<Buffer> larger = Buffer::allocate(round_up(bytes, huge_page_bytes), "the workspace");
    if (!larger.ok()) return larger.status();
    workspace = std::move(*larger);
  }
  function(workspace.data());
  if (kept != nullptr) *kept = std::move(workspace);
  return {};
}

}  // namespace tilewright::detail
