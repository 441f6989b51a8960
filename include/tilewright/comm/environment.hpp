#pragma once

// These functions learn about a process's job from its environment variables and its ancestors.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <fstream>
#include <map>
#include <optional>
#include <string>

#include "tilewright/comm/segment.hpp"

namespace tilewright::comm::detail {

/// A set of environment variables. An empty variable counts as unset.
class Environment {
 public:
  using Variables = std::map<std::string, std::string, std::less<>>;

  explicit Environment(Variables variables) : variables_(std::move(variables)) {}

  static Environment of_this_process() {
    Variables variables;
    for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
      const std::string_view text = *entry;
      if (const std::size_t equals = text.find('='); equals != std::string_view::npos)
        variables.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
    return Environment(std::move(variables));
  }

  const Variables& variables() const { return variables_; }

  std::string_view text(std::string_view name) const {
    const auto found = variables_.find(name);
    return found == variables_.end() ? std::string_view("") : std::string_view(found->second);
  }

  bool has(std::string_view name) const { return !text(name).empty(); }

  /// Returns nothing if the variable is unset or is not an integer.
  std::optional<Index> integer(std::string_view name) const {
    const std::string_view digits = text(name);
    const char* const last = digits.data() + digits.size();
    Index value = 0;
    const auto [end, error] = std::from_chars(digits.data(), last, value);
    return error == std::errc() && end == last ? std::optional(value) : std::nullopt;
  }

  /// Reads an integer from `least` to `most`, or fails with a message that names the variable.
  Result<Index> whole_number(std::string_view name, Index least, Index most) const {
    if (const auto value = integer(name); value && *value >= least && *value <= most) return *value;
    return invalid_value(name, " is '", text(name), "'; it must be a whole number from ", least,
                         " to ", most);
  }

 private:
  Variables variables_;
};

/// Returns whether a process on this host has bound that TCP port. The probe binds instead of
/// connecting, because the server would mistake a connection for a rank.
inline bool is_port_held(std::uint16_t port) {
  const Descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  return bind(probe.number(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
         errno == EADDRINUSE;
}

/// Checks that the launcher's PMI server can be reached. Call it before starting MPI, because MPICH
/// ends the process if it cannot reach the server.
inline Status check_pmi_server(const Environment& environment) {
  if (const auto socket = environment.whole_number("PMI_FD", 0, INT32_MAX); socket.ok()) {
    int type = 0;
    socklen_t size = sizeof type;
    if (getsockopt(static_cast<int>(*socket), SOL_SOCKET, SO_TYPE, &type, &size) == 0) return {};
    return comm_error("PMI_FD is ", *socket,
                      ", but that is no open socket; a wrapper must pass it on to the rank");
  }
  // Hydra serves its port on each rank's own host. Other launchers may serve theirs elsewhere.
  if (!environment.has("PMI_PORT") || !environment.has("MPI_LOCALNRANKS")) return {};
  const std::string_view address = environment.text("PMI_PORT");
  const std::string_view digits = address.substr(address.rfind(':') + 1);
  std::uint16_t port = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), port);
  if (is_port_held(port)) return {};
  return comm_error("PMI_PORT is '", address, "', but no launcher on this host listens there");
}

/// Returns whether `variable` was in the initial environment of `process`. It returns false if that
/// environment cannot be read.
inline bool was_started_with(pid_t process, std::string_view variable) {
  const std::string assignment = std::string(variable) + "=";
  std::ifstream environment("/proc/" + std::to_string(process) + "/environ");
  for (std::string entry; std::getline(environment, entry, '\0');) {
    if (entry.starts_with(assignment)) return true;
  }
  return false;
}

/// Returns the nearest ancestor that was started without this variable, and so must have set it.
/// This skips wrapper scripts, which inherit the variable. It returns 0 if only init is left.
inline pid_t process_that_set(std::string_view variable) {
  for (pid_t process = getppid(); process > 1;) {
    if (!was_started_with(process, variable)) return process;
    std::ifstream status("/proc/" + std::to_string(process) + "/status");
    process = 0;
    for (std::string line; std::getline(status, line);) {
      if (line.starts_with("PPid:\t"))
        std::from_chars(line.data() + 6, line.data() + line.size(), process);
    }
  }
  return 0;
}

}  // namespace tilewright::comm::detail
