#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <system_error>
#include <thread>

#include "tilewright/comm/segment.hpp"
#include "tilewright/comm/wait.hpp"

namespace tilewright::comm::detail {

/// Gives the processes of one host their shared Segment. The first to bind the socket creates the
/// segment. While its Rendezvous lives, it passes the file to any process of the same user that
/// knows the name. The socket is in the abstract namespace, so it leaves nothing in the file
/// system.
class Rendezvous {
 public:
  explicit Rendezvous(std::string_view name) {
    const std::string path =
        "tilewright-" + std::to_string(geteuid()) + "-" + std::to_string(digest(name));
    address_.sun_family = AF_UNIX;
    path.copy(address_.sun_path + 1, sizeof address_.sun_path - 1);
  }

  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;

  ~Rendezvous() {
    if (!server_.joinable()) return;
    shutdown(listener_.number(), SHUT_RDWR);
    server_.join();
  }

  /// Returns the FNV-1a hash, which unlike std::hash is the same in every build.
  static std::uint64_t digest(std::string_view text) {
    std::uint64_t hash = 0xcbf29ce484222325;
    for (const char letter : text)
      hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
    return hash;
  }

  /// Creates the segment or receives it, depending on which process arrives first.
  Result<std::shared_ptr<Segment>> meet(Index bytes, const WaitLimits& wait_limits) {
    for (const Wait wait(wait_limits); !wait.is_over();) {
      TILEWRIGHT_TRY(wait.check_interrupt());
      Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
      if (!socket.is_open()) return system_error("open a socket to meet the other ranks");
      const auto* const address = reinterpret_cast<const sockaddr*>(&address_);
      if (bind(socket.number(), address, sizeof address_) == 0)
        return host(std::move(socket), bytes);
      if (errno != EADDRINUSE) return system_error("bind a socket to meet the other ranks");
      if (connect(socket.number(), address, sizeof address_) == 0) {
        if (!is_ours(socket)) return comm_error("another user's process has this job's socket");
        if (Descriptor file = receive(socket); file.is_open())
          return Segment::map(std::move(file), bytes);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return comm_error("the first rank of this host did not share its memory", within(wait_limits));
  }

 private:
  /// A message of one byte that carries a file descriptor. It points into itself, so do not copy
  /// it.
  struct FileMessage {
    char byte = 0;
    iovec content{&byte, 1};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
    msghdr message{nullptr, 0, &content, 1, control.data(), control.size(), 0};

    cmsghdr* header() { return reinterpret_cast<cmsghdr*>(control.data()); }
  };

  static bool is_ours(const Descriptor& socket) {
    const std::optional<ucred> peer = peer_credentials(socket.number());
    return peer && peer->uid == geteuid();
  }

  /// Returns a closed Descriptor if none arrives within 200 ms.
  static Descriptor receive(const Descriptor& socket) {
    FileMessage packet;
    pollfd readable{socket.number(), POLLIN, 0};
    int file = -1;
    if (poll(&readable, 1, 200) == 1 &&
        recvmsg(socket.number(), &packet.message, MSG_CMSG_CLOEXEC) == 1 &&
        packet.header()->cmsg_type == SCM_RIGHTS) {
      std::memcpy(&file, CMSG_DATA(packet.header()), sizeof file);
    }
    return Descriptor(file);
  }

  static void send(const Descriptor& socket, int file) {
    FileMessage packet;
    packet.header()->cmsg_len = CMSG_LEN(sizeof file);
    packet.header()->cmsg_level = SOL_SOCKET;
    packet.header()->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(packet.header()), &file, sizeof file);
    // A failure needs no handling, because a client that receives nothing connects again.
    sendmsg(socket.number(), &packet.message, MSG_NOSIGNAL);
  }

  /// Creates the segment, and starts a thread that serves it on the bound socket.
  Result<std::shared_ptr<Segment>> host(Descriptor socket, Index bytes) {
    listener_ = std::move(socket);
    if (listen(listener_.number(), SOMAXCONN) != 0)
      return system_error("listen for the other ranks");
    auto segment = Segment::create(bytes);
    TILEWRIGHT_TRY(segment.status());
    try {
      server_ = std::thread([this, shared = *segment] { serve(*shared); });
    } catch (const std::system_error& error) {
      return comm_error("could not start a thread to meet the other ranks: ", error.what());
    }
    return segment;
  }

  /// Sends the segment's file to each client, until the listener is shut down.
  void serve(const Segment& segment) const {
    for (pollfd listening{listener_.number(), POLLIN, 0}; (listening.revents & POLLHUP) == 0;) {
      if (poll(&listening, 1, -1) != 1) continue;
      const Descriptor client(accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC));
      if (client.is_open() && is_ours(client)) send(client, segment.file().number());
    }
  }

  sockaddr_un address_{};
  Descriptor listener_;
  std::thread server_;
};

}  // namespace tilewright::comm::detail
