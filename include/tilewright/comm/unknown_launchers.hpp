#pragma once

// These checks recognise a rank whose launcher has not said enough to form the team. Such a process
// must not become a team of one, because it would return its partial sums as the results.

#include <algorithm>
#include <array>

#include "tilewright/comm/environment.hpp"

namespace tilewright::comm::detail {

/// These variables hold a rank. A leading * stands for any prefix. "*_RANK" would be too wide,
/// because it matches settings such as LORA_RANK.
inline constexpr auto rank_variables = std::to_array<std::string_view>(
    {"RANK", "LOCAL_RANK", "GLOBAL_RANK", "WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK",
     "ALPS_APP_PE", "MPIRUN_RANK", "MPI_RANK", "MP_CHILD", "HOROVOD_RANK", "JSM_NAMESPACE_RANK",
     "*_WORLD_RANK", "*_GLOBAL_RANK", "*_LOCAL_RANK", "*_TASK_RANK", "*RANKID"});

/// These variables hold a rank, but are also set to 0 in a batch script.
inline constexpr auto batch_rank_variables =
    std::to_array<std::string_view>({"SLURM_PROCID", "SLURM_LOCALID", "PBS_VNODENUM"});

/// These variables hold a number of ranks.
inline constexpr auto size_variables = std::to_array<std::string_view>(
    {"*WORLD_SIZE", "PMI_SIZE", "MPI_LOCALNRANKS", "MPIRUN_NPROCS", "HOROVOD_SIZE", "FLUX_JOB_SIZE",
     "JSM_NAMESPACE_SIZE", "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"});

/// These variables locate a launcher's server, and say nothing about the ranks.
inline constexpr auto server_variables = std::to_array<std::string_view>(
    {"PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PALS_APID", "ALPS_APP_ID"});

/// These words mark settings in which "rank" is a matrix's, such as LORA_RANK beside LORA_SIZE.
inline constexpr auto matrix_rank_words =
    std::to_array<std::string_view>({"LORA", "ADAPTER", "EMBED", "MATRIX", "SVD"});

template <std::size_t N>
bool is_among(std::string_view name, const std::array<std::string_view, N>& patterns) {
  return std::ranges::any_of(patterns, [&](std::string_view pattern) {
    return pattern.starts_with('*') ? name.ends_with(pattern.substr(1)) : name == pattern;
  });
}

/// Returns whether `name` is some X_RANK for which X_SIZE, or a similar variable, counts several
/// ranks and includes this one.
inline bool is_one_of_several(const Environment& environment, std::string_view name, Index rank) {
  constexpr std::string_view suffix = "_RANK";
  const auto mentions = [&](std::string_view word) { return name.find(word) != name.npos; };
  if (!name.ends_with(suffix) || std::ranges::any_of(matrix_rank_words, mentions)) return false;
  const std::string prefix(name.substr(0, name.size() - suffix.size()));
  return std::ranges::any_of(
      std::array{"_SIZE", "_NRANKS", "_NUM_RANKS", "_NPROCS", "_NTASKS"}, [&](const char* count) {
        return environment.integer(prefix + count).value_or(0) > std::max<Index>(rank, 1);
      });
}

/// Fails if a variable suggests that this process has peers. Even a rank of 0 does, because it may
/// be the first of many, unless a launcher has said that the process is `in_job_of_one`.
inline Status check_alone(const Environment& environment, bool in_job_of_one) {
  in_job_of_one |= environment.integer("WORLD_SIZE") == 1 && !environment.has("PMIX_RANK");
  for (const auto& [name, text] : environment.variables()) {
    const std::optional<Index> number = environment.integer(name);
    if (text.empty() || number == -1) continue;
    const bool suggests_peers =
        (is_among(name, rank_variables) && (number != 0 || !in_job_of_one)) ||
        (is_among(name, batch_rank_variables) && number != 0) ||
        (is_among(name, size_variables) && number != 1) ||
        (is_among(name, server_variables) && !in_job_of_one) ||
        (number && is_one_of_several(environment, name, *number));
    if (!suggests_peers) continue;
    return invalid_value(
        name, " is '", text,
        "', so this process may be one of several ranks, but its launcher has not said enough to "
        "form the team. Pass an MPI communicator, or set RANK, WORLD_SIZE and TILEWRIGHT_JOB. To "
        "run it alone, start it with `tilewright launch -n 1`");
  }
  return {};
}

}  // namespace tilewright::comm::detail
