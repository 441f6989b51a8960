#pragma once

// These functions read a process's rank and job from the variables that its launcher set.

#include <algorithm>
#include <array>

#include "tilewright/comm/environment.hpp"
#include "tilewright/comm/mpi_loader.hpp"
#include "tilewright/comm/unknown_launchers.hpp"

namespace tilewright::comm::detail {

enum class HostCount : std::uint8_t { one, several, unknown };

/// What the launcher says about this process and its job.
struct LaunchInfo {
  Index rank = 0;
  std::optional<Index> size = 1;  ///< This is empty if only MPI can tell.
  Index least_size = 1;           ///< This is a lower bound, for when `size` is empty.
  HostCount hosts = HostCount::one;
  std::string job{};               ///< This name is unique among the host's running jobs.
  std::optional<MpiFamily> mpi{};  ///< These libraries can connect the ranks.
  /// This is the launcher's process on this host if it should outlive the ranks, and otherwise 0.
  pid_t launcher = 0;
};

/// The names of one launcher's environment variables. Where a fact has several names, the first
/// that is set is used.
struct Launcher {
  using Names = std::array<std::string_view, 2>;

  std::string_view sign{};  ///< This tells it from other launchers that set the same `rank`.
  std::string_view rank;
  Names size;
  Names local_size{};
  std::string_view host_count{};
  std::array<std::string_view, 4> job{};  ///< Together these name the job, if the first is set.
  std::optional<MpiFamily> mpi{};

  /// This is true if the launcher typically runs inside another launcher's task. If it starts a
  /// single rank, the user means a team of one, whatever the outer launcher says. Another
  /// launcher's single rank may be only the shell or container in which the real launcher was run.
  bool is_innermost = false;

  /// This is true if the launcher serves PMI or PMIx on request, through which MPI connects the
  /// ranks.
  bool is_resource_manager = false;
};

/// The first match is used, so a launcher comes before those that it may run under.
inline constexpr std::array launchers{
    // tilewright launch
    Launcher{.sign = "TILEWRIGHT_JOB",
             .rank = "RANK",
             .size = {"WORLD_SIZE"},
             .local_size = {"LOCAL_WORLD_SIZE"},
             .is_innermost = true},
    // torchrun
    Launcher{
        .sign = "TORCHELASTIC_RUN_ID",
        .rank = "RANK",
        .size = {"WORLD_SIZE"},
        .local_size = {"LOCAL_WORLD_SIZE"},
        .job = {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"},
        .is_innermost = true},
    // Open MPI's mpirun
    Launcher{.rank = "OMPI_COMM_WORLD_RANK",
             .size = {"OMPI_COMM_WORLD_SIZE"},
             .local_size = {"OMPI_COMM_WORLD_LOCAL_SIZE"},
             .job = {"PMIX_NAMESPACE", "PMIX_SERVER_URI2"},
             .mpi = MpiFamily::open_mpi,
             .is_innermost = true},
    // MVAPICH's mpirun_rsh
    Launcher{.rank = "MV2_COMM_WORLD_RANK",
             .size = {"MV2_COMM_WORLD_SIZE"},
             .local_size = {"MV2_COMM_WORLD_LOCAL_SIZE"},
             .mpi = MpiFamily::mpich},
    // Hydra, the mpirun of MPICH, Intel MPI and MVAPICH. Over a port, it does not give the size.
    Launcher{.sign = "MPI_LOCALNRANKS",
             .rank = "PMI_ID",
             .size = {},
             .local_size = {"MPI_LOCALNRANKS"},
             .job = {"PMI_PORT"},
             .mpi = MpiFamily::mpich},
    Launcher{.sign = "MPI_LOCALNRANKS",
             .rank = "PMI_RANK",
             .size = {"PMI_SIZE"},
             .local_size = {"MPI_LOCALNRANKS"},
             .mpi = MpiFamily::mpich,
             .is_innermost = true},
    // horovodrun with Gloo
    Launcher{.rank = "HOROVOD_RANK",
             .size = {"HOROVOD_SIZE"},
             .local_size = {"HOROVOD_LOCAL_SIZE"},
             .job = {"HOROVOD_GLOO_RENDEZVOUS_PORT", "HOROVOD_GLOO_RENDEZVOUS_ADDR"}},
    // DeepSpeed, and whatever else follows torch.distributed's convention
    Launcher{.rank = "RANK",
             .size = {"WORLD_SIZE"},
             .local_size = {"LOCAL_WORLD_SIZE", "LOCAL_SIZE"},
             .job = {"MASTER_PORT", "MASTER_ADDR"}},
    // flux run
    Launcher{.rank = "FLUX_TASK_RANK",
             .size = {"FLUX_JOB_SIZE"},
             .host_count = "FLUX_JOB_NNODES",
             .job = {"FLUX_JOB_ID", "FLUX_JOB_TMPDIR"},
             .is_resource_manager = true},
    // LSF's jsrun
    Launcher{.rank = "JSM_NAMESPACE_RANK",
             .size = {"JSM_NAMESPACE_SIZE"},
             .local_size = {"JSM_NAMESPACE_LOCAL_SIZE"},
             .job = {"PMIX_NAMESPACE", "LSB_JOBID"},
             .is_resource_manager = true},
    // Slurm's srun. With --preserve-env, SLURM_NTASKS is the allocation's and not the step's.
    Launcher{.rank = "SLURM_PROCID",
             .size = {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
             .host_count = "SLURM_STEP_NUM_NODES",
             .job = {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEPID"},
             .is_resource_manager = true},
    // Cray's PALS
    Launcher{.rank = "PALS_RANKID",
             .size = {"PMI_SIZE"},
             .local_size = {"PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"},
             .job = {"PALS_APID"},
             .mpi = MpiFamily::mpich},
    // Any other server of PMI
    Launcher{.rank = "PMI_RANK",
             .size = {"PMI_SIZE"},
             .local_size = {"PMI_LOCAL_SIZE"},
             .job = {"PMI_JOBID"},
             .mpi = MpiFamily::mpich}};

/// Returns the first of these names that is set, or an empty name.
inline std::string_view first_set(const Environment& environment, const Launcher::Names& names) {
  const auto* const found =
      std::ranges::find_if(names, [&](std::string_view name) { return environment.has(name); });
  return found == names.end() ? "" : *found;
}

/// Slurm also gives a rank and a task count to a batch script and to salloc's shell, which are
/// single processes. They have no step, or one with a reserved number that may be printed signed.
inline bool is_in_slurm_step(const Environment& environment) {
  constexpr Index last_normal_step = 0xfffffff0;
  const auto step = environment.integer(first_set(environment, {"SLURM_STEP_ID", "SLURM_STEPID"}));
  return step ? *step >= 0 && *step <= last_normal_step : environment.has("SLURM_STEP_NUM_TASKS");
}

/// Returns whether the environment has the variables by which this launcher is recognised.
inline bool was_started_by(const Launcher& launcher, const Environment& environment) {
  // PyTorch programs write -1 for "not distributed".
  if (!environment.has(launcher.rank) || environment.text(launcher.rank) == "-1") return false;
  if (!launcher.sign.empty() && !environment.has(launcher.sign)) return false;
  if (launcher.rank == "SLURM_PROCID" && !is_in_slurm_step(environment)) return false;
  return launcher.size[0].empty() || !first_set(environment, launcher.size).empty();
}

inline HostCount count_hosts(const Launcher& launcher, const Environment& environment, Index size) {
  if (const auto local_size = environment.integer(first_set(environment, launcher.local_size)))
    return *local_size == size ? HostCount::one : HostCount::several;
  if (const auto hosts = environment.integer(launcher.host_count))
    return *hosts == 1 ? HostCount::one : HostCount::several;
  return HostCount::unknown;
}

/// Returns a name that tells this job from the others on the host, or an empty one if nothing does.
inline std::string name_job(const Launcher& launcher, const Environment& environment) {
  // The user's name is only added to the launcher's, since several jobs may have inherited it.
  std::string job(environment.text("TILEWRIGHT_JOB"));
  if (environment.has(launcher.job[0])) {
    for (const std::string_view name : launcher.job) job.append(" ").append(environment.text(name));
    return job;
  }
  if (launcher.rank == "RANK") return job;  // One shell may start several such jobs by hand.

  // A launcher has one process on each host for the job, which starts the ranks and serves PMI.
  const Result<Index> socket = environment.whole_number("PMI_FD", 0, INT32_MAX);
  const auto server = socket.ok() ? peer_credentials(static_cast<int>(*socket)) : std::nullopt;
  const pid_t process = server && server->pid != 0 ? server->pid : process_that_set(launcher.rank);
  return process == 0 ? job : job + " process " + std::to_string(process);
}

/// A resource manager connects MPI's ranks only if it was asked to serve PMI or PMIx.
inline std::optional<MpiFamily> find_mpi(const Launcher& launcher, const Environment& environment) {
  if (!launcher.is_resource_manager) return launcher.mpi;
  if (environment.has("PMIX_RANK")) return MpiFamily::open_mpi;
  if (environment.has("PMI_RANK")) return MpiFamily::mpich;
  return std::nullopt;
}

/// Reads and checks the variables of a launcher that `was_started_by` has recognised.
inline Result<LaunchInfo> read_launcher(const Launcher& launcher, const Environment& environment) {
  LaunchInfo launched{.size = std::nullopt,
                      .hosts = HostCount::unknown,
                      .job = name_job(launcher, environment),
                      .mpi = find_mpi(launcher, environment)};
  if (const std::string_view name = first_set(environment, launcher.size); !name.empty()) {
    const Result<Index> size = environment.whole_number(name, 1, INT32_MAX);
    TILEWRIGHT_TRY(size.status());
    launched.size = *size;
    launched.hosts = count_hosts(launcher, environment, *size);
    if (launched.job.empty() && *size > 1 && launched.hosts != HostCount::several) {
      return invalid_value(name,
                           " is set, but nothing names the job; set TILEWRIGHT_JOB to a text of "
                           "its own, or start the ranks with `tilewright launch`");
    }
  }
  const Result<Index> rank =
      environment.whole_number(launcher.rank, 0, launched.size.value_or(INT32_MAX) - 1);
  TILEWRIGHT_TRY(rank.status());
  launched.rank = *rank;
  // `tilewright launch` is not watched, because it ends its ranks itself, and because a shell that
  // sets TILEWRIGHT_JOB by hand may exit before them.
  if (launcher.is_innermost && launcher.sign != "TILEWRIGHT_JOB")
    launched.launcher = process_that_set(launcher.rank);
  const auto local_size = environment.integer(first_set(environment, launcher.local_size));
  launched.least_size = std::max(*rank + 1, local_size.value_or(1));
  return launched;
}

/// Finds the launcher that defines this process's team. It returns a job of one rank only if no
/// variable suggests that there are others.
inline Result<LaunchInfo> read_launch(
    const Environment& environment = Environment::of_this_process()) {
  bool in_job_of_one = false;
  // This is a variable of an `is_innermost` launcher that has started a job of one rank.
  std::string_view innermost;
  for (const Launcher& launcher : launchers) {
    if (!was_started_by(launcher, environment)) continue;
    // Only a launcher that was itself started within that job can overrule it.
    if (!innermost.empty() && !was_started_with(process_that_set(launcher.rank), innermost))
      continue;
    Result<LaunchInfo> launched = read_launcher(launcher, environment);
    if (!launched.ok() || launched->size != 1) return launched;
    if (launcher.is_innermost) innermost = launcher.sign.empty() ? launcher.rank : launcher.sign;
    // In a Slurm job of one rank, PMIX_RANK=0 belongs to that job unless another server has set it.
    const std::string_view server = environment.text("PMIX_NAMESPACE");
    in_job_of_one |=
        launcher.rank != "SLURM_PROCID" || server.empty() || server.starts_with("slurm.");
  }
  if (innermost.empty()) TILEWRIGHT_TRY(check_alone(environment, in_job_of_one));
  return LaunchInfo{};
}

}  // namespace tilewright::comm::detail
