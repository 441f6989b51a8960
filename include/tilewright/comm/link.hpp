#pragma once

#include <mutex>
#include <span>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::comm {

/// A value for one of the flags that a peer keeps for this rank.
struct Signal {
  int flag;
  Index value;
};

namespace detail {

/// A control message to a rank on another host. Data may come with it.
struct Control {
  enum class Kind : std::uint8_t {
    signal,   ///< The data has been written, so the receiver sets the flag.
    get,      ///< The receiver puts `wanted` at `reply_to`, and sends the signal back.
    leaving,  ///< The sender has left the team, and sends nothing more.
    failing,  ///< The sender has failed, and the data is the reason.
  };

  Kind kind;
  int from;
  Signal signal{};
  Range wanted{};
  Index reply_to = 0;
};

/// Hold this mutex to use any Link or MPI itself, because MPI serves only one thread at a time.
inline std::mutex link_mutex;

/// Carries control messages and data between hosts. Transfers advance only while it is polled.
class Link {
 public:
  virtual ~Link() = default;

  /// Starts to copy `data` to `offset` in the peer's memory. `data` must not change until the send
  /// completes. The peer gets `control` after its data, and after all earlier control messages.
  virtual Status send(int peer, const Control& control, std::span<const std::byte> data,
                      Index offset) = 0;

  /// Advances the transfers without blocking, and calls `deliver` for each control message that has
  /// arrived. `deliver` may send.
  virtual Status poll(std::byte* memory, FunctionRef<void(const Control&)> deliver) = 0;

  /// Returns a peer to which a send is incomplete, or -1 if there is none.
  virtual int sending_to() const = 0;
  virtual bool is_receiving() const = 0;

  /// Returns whether any thread may use the link, and not only the one that calls the team.
  virtual bool serves_any_thread() const = 0;

  /// Call this only when the link is neither sending nor receiving. A link that was never closed
  /// must not be destroyed. Unless `peers_are_done`, its communicator is kept for their late
  /// messages.
  virtual void close(bool peers_are_done) = 0;
};

}  // namespace detail
}  // namespace tilewright::comm
