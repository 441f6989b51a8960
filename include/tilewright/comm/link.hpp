#pragma once

#include <mutex>
#include <span>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::comm {

/// Sets one of the flags that a peer keeps for this rank.
struct Signal {
  int flag;
  Index value;
};

namespace detail {

/// What one rank tells another that shares no memory with it.
struct Control {
  enum class Kind : std::uint8_t {
    signal,   ///< Its data has been put.
    get,      ///< Put `wanted` at `reply_to`, and send the signal back.
    leaving,  ///< The last that a rank sends, unless it fails.
    failing,  ///< Its data is the reason.
  };

  Kind kind;
  int from;
  Signal signal{};
  Range wanted{};
  Index reply_to = 0;
};

/// Hold it to use any Link, or MPI itself: that serves one of the process's threads at a time.
inline std::mutex link_mutex;

/// Carries notices and data between hosts. Nothing moves unless it is polled.
class Link {
 public:
  virtual ~Link() = default;

  /// Starts to copy `data` to `offset` in the peer's `memory`. It must stay as it is until that is
  /// done. The peer gets the control after its data, and after all earlier notices.
  virtual Status send(int peer, const Control& control, std::span<const std::byte> data,
                      Index offset) = 0;

  /// Moves what it can without waiting. `deliver` may send.
  virtual Status poll(std::byte* memory, FunctionRef<void(const Control&)> deliver) = 0;

  /// A peer to which a send is not yet done, or -1.
  virtual int sending_to() const = 0;
  virtual bool is_receiving() const = 0;

  /// Whether any thread may call it, and not just the one that calls the team.
  virtual bool serves_any_thread() const = 0;

  /// Call it only when it is neither sending nor receiving. If it is never called, the link must
  /// not
  /// be destroyed. Unless the peers are `peers_are_done` for good, an address is kept for their
  /// last words.
  virtual void close(bool peers_are_done) = 0;
};

}  // namespace detail
}  // namespace tilewright::comm
