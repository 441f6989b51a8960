#pragma once

#include <sys/socket.h>

#include <charconv>
#include <optional>

#include "tilewright/comm/mpi_library.hpp"
#include "tilewright/core/index.hpp"

namespace tilewright::comm::detail {

/// What the program that started this process says of its job.
struct Launched {
  Index rank = 0;
  Index size = 1;
  bool on_one_host = true;
  bool is_sure = true;  ///< Of that.
  std::string job{};    ///< No other job that is running on this host has the same.
  std::optional<MpiFamily> mpi{};
};

inline std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline Result<Index> whole_variable(const char* name, Index least, Index most) {
  const std::string text = variable(name);
  Index value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && *end == '\0' && value >= least && value <= most) return value;
  return invalid_value(name, " is '", text, "'; it must be a whole number from ", least, " to ",
                       most);
}

/// MPICH's launcher gives a job no name, but each rank has a socket to the same process of it.
inline std::string hydra_process() {
  const Result<Index> socket = whole_variable("PMI_FD", 0, INT32_MAX);
  ucred peer{};
  socklen_t size = sizeof peer;
  if (socket.ok()) getsockopt(static_cast<int>(*socket), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return std::to_string(peer.pid);
}

/// The variables of one launcher.
struct Launcher {
  const char* sign;  ///< Set only by it.
  const char* rank;
  const char* size;
  const char* local_size;
  std::array<const char*, 4> job;
  std::optional<MpiFamily> mpi{};
};

/// Those that may run under another come first.
inline constexpr std::array launchers{
    Launcher{"TILEWRIGHT_JOB", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", {"TILEWRIGHT_JOB"}},
    Launcher{"TORCHELASTIC_RUN_ID",
             "RANK",
             "WORLD_SIZE",
             "LOCAL_WORLD_SIZE",
             {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"}},
    Launcher{"OMPI_COMM_WORLD_RANK",
             "OMPI_COMM_WORLD_RANK",
             "OMPI_COMM_WORLD_SIZE",
             "OMPI_COMM_WORLD_LOCAL_SIZE",
             {"PMIX_NAMESPACE", "PMIX_SERVER_URI2"},
             MpiFamily::open_mpi},
    Launcher{"PMI_RANK", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {"PMI_PORT"}, MpiFamily::mpich},
    Launcher{
        "WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", {"MASTER_ADDR", "MASTER_PORT"}}};

inline Result<Launched> read_launch() {
  const auto* const launcher = std::ranges::find_if(
      launchers, [](const Launcher& own) { return !variable(own.sign).empty(); });
  if (launcher == launchers.end()) {
    if (variable("PMIX_RANK").empty()) return Launched{};
    return invalid_value(
        "PMIX_RANK is set by a launcher that is not known; start the ranks with mpirun, or pass an "
        "MPI communicator");
  }
  const Result<Index> size = whole_variable(launcher->size, 1, INT32_MAX);
  TILEWRIGHT_TRY(size.status());
  const Result<Index> rank = whole_variable(launcher->rank, 0, *size - 1);
  TILEWRIGHT_TRY(rank.status());

  // Where it does not say, only MPI can find out.
  const std::string local_size = variable(launcher->local_size);
  const bool on_one_host =
      local_size.empty() ? !launcher->mpi : local_size == std::to_string(*size);
  std::string job = launcher->mpi == MpiFamily::mpich ? hydra_process() : "";
  for (const char* name : launcher->job) job += name != nullptr ? variable(name) : "";
  if (job.empty() && *size > 1) {
    return invalid_value(launcher->size,
                         " is set, but nothing names the job; set TILEWRIGHT_JOB to "
                         "a text of its own, or start the ranks with `tilewright launch`");
  }
  return Launched{*rank, *size, on_one_host, !local_size.empty(), job, launcher->mpi};
}

}  // namespace tilewright::comm::detail
