#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::comm::detail {

/// Returns an error that describes `errno`. Call it directly after the system call that failed.
inline Status system_error(std::string_view what) {
  return comm_error("could not ", what, ": ", std::strerror(errno));
}

/// Owns a file descriptor, or nothing if the number is negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (is_open()) ::close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

/// Returns who is at the other end of a local socket, or nothing if the kernel does not say.
inline std::optional<ucred> peer_credentials(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer;
}

/// The memory that the ranks of one host share. Its file has no name, so only processes that are
/// given the descriptor can reach it, and it is freed when the last of them ends. It starts as
/// zeros, and each page is placed near the rank that first touches it.
class Segment {
 public:
  static Result<std::shared_ptr<Segment>> create(Index bytes) {
    Descriptor file(memfd_create("tilewright", MFD_CLOEXEC));
    if (file.is_open() && fchmod(file.number(), 0600) == 0 && ftruncate(file.number(), bytes) == 0)
      return map(std::move(file), bytes);
    return system_error("create " + std::to_string(bytes) + " bytes of shared memory");
  }

  /// Maps the file, and fails unless it has exactly `bytes`.
  static Result<std::shared_ptr<Segment>> map(Descriptor file, Index bytes) {
    struct stat facts {};
    if (fstat(file.number(), &facts) != 0) return system_error("measure the shared memory");
    if (facts.st_size != bytes) {
      return comm_error("the other ranks share ", facts.st_size, " bytes, and this one would ",
                        bytes, "; all must have the same team size, stage_bytes and spare_bytes");
    }
    void* const data = mmap(nullptr, static_cast<std::size_t>(bytes), PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_NORESERVE, file.number(), 0);
    if (data == MAP_FAILED)
      return system_error("map " + std::to_string(bytes) + " bytes of shared memory");
    madvise(data, static_cast<std::size_t>(bytes), MADV_HUGEPAGE);
    return std::make_shared<Segment>(std::move(file), static_cast<std::byte*>(data), bytes);
  }

  Segment(Descriptor file, std::byte* data, Index bytes)
      : file_(std::move(file)), data_(data), bytes_(bytes) {}
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() { munmap(data_, static_cast<std::size_t>(bytes_)); }

  std::byte* data() const { return data_; }
  const Descriptor& file() const { return file_; }

  // Each rank's process locks one byte of the file. The kernel drops the lock when the process
  // ends, which is how the others detect its death. The child of a fork does not inherit the lock.

  /// Takes the rank's lock, and returns false if another process holds it.
  bool hold(int rank) const {
    struct flock lock = lock_of(rank);
    return fcntl(file_.number(), F_SETLK, &lock) == 0;
  }

  bool is_held_by_another(int rank) const {
    struct flock lock = lock_of(rank);
    return fcntl(file_.number(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

 private:
  static struct flock lock_of(int rank) {
    struct flock lock {};
    lock.l_type = F_WRLCK;
    lock.l_start = rank;
    lock.l_len = 1;
    return lock;
  }

  Descriptor file_;
  std::byte* data_;
  Index bytes_;
};

}  // namespace tilewright::comm::detail
