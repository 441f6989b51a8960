#pragma once

// These functions create a Team. Those that connect processes wait until every rank has joined.

#include <fstream>
#include <numeric>
#include <random>

#include "tilewright/comm/launchers.hpp"
#include "tilewright/comm/mpi_link.hpp"
#include "tilewright/comm/rendezvous.hpp"
#include "tilewright/comm/team.hpp"

namespace tilewright::comm {
namespace detail {

inline Index segment_bytes(const Topology& topology, const TeamOptions& options) {
  return std::ssize(topology.neighbours) *
         Mailbox::bytes(topology.size, TeamLayout(options, topology.size).bytes());
}

inline Topology on_one_host(Index rank, Index size) {
  Topology topology{static_cast<int>(rank), static_cast<int>(size),
                    std::vector<int>(static_cast<std::size_t>(size))};
  std::iota(topology.neighbours.begin(), topology.neighbours.end(), 0);
  return topology;
}

inline Status check_same_layout(int peer, Index theirs, Index own) {
  if (theirs == own) return {};
  return comm_error("rank ", peer, " has other stage_bytes or spare_bytes than this one");
}

/// Maps the segment that the ranks of this host know by `name`, and waits for all ranks to join.
/// Each rank signals its layout's fingerprint, so that different options are detected.
inline Result<Team> join(Topology topology, std::string_view name, const TeamOptions& options) {
  const Index bytes = segment_bytes(topology, options);
  Rendezvous rendezvous(name);
  const auto segment = topology.neighbours.size() == 1
                           ? Segment::create(bytes)
                           : rendezvous.meet(bytes, options.wait_limits);
  TILEWRIGHT_TRY(segment.status());
  if (!(*segment)->hold(topology.rank))
    return comm_error("another process is rank ", topology.rank, " of this job");
  topology.segment = *segment;

  Team team = TeamAccess::make(std::move(topology), options);
  Transport& transport = TeamAccess::state(team).transport;
  const Signal joined{TeamLayout::joined_flag, TeamLayout(options, team.size()).fingerprint()};
  for (int peer = 0; peer < team.size(); ++peer) TILEWRIGHT_TRY(transport.signal(peer, joined));
  TILEWRIGHT_TRY(transport.wait({0, team.size()}, {joined.flag, 1}));
  for (int peer = 0; peer < team.size(); ++peer)
    TILEWRIGHT_TRY(check_same_layout(peer, transport.signalled(peer, joined.flag), joined.value));
  return team;
}

/// What each rank of a communicator sends to the others when they form a team.
struct RankInfo {
  std::uint64_t host;
  std::uint64_t nonce;  ///< This is random, and the first rank's serves as the job's name.
  Index layout;

  /// Processes count as one host only if they have the same kernel, host name, network namespace,
  /// user and `options.host`.
  static RankInfo of(const TeamOptions& options, int ranks) {
    std::string host;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> host;
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    struct stat network {};
    stat("/proc/self/ns/net", &network);
    host += name.data() + std::to_string(network.st_ino) + " " + std::to_string(geteuid()) + " " +
            options.host;
    std::random_device random;
    return {Rendezvous::digest(host), std::uint64_t{random()} << 32 | random(),
            TeamLayout(options, ranks).fingerprint()};
  }
};

/// Polls `request` until it completes. It releases `lock` between polls, so that the process's
/// other teams can use MPI.
inline Status finish(const MpiLibrary& mpi, MpiLibrary::Handle& request,
                     const WaitLimits& wait_limits, std::unique_lock<std::mutex>& lock) {
  for (const Wait wait(wait_limits); request != 0; lock.lock()) {
    TILEWRIGHT_TRY(mpi.test(request));
    lock.unlock();
    TILEWRIGHT_TRY(wait.check_interrupt());
    if (wait.is_over())
      return comm_error("a rank of the communicator did not join the team", within(wait_limits));
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return {};
}

/// Forms a team on a duplicate of the communicator. It uses only non-blocking collectives, so that
/// a missing rank causes a time-out and not a hang.
inline Result<Team> join_communicator(const MpiLibrary& mpi, MpiLibrary::Handle given,
                                      const TeamOptions& options) {
  if (given == 0 || given == mpi.comm_null) return invalid_value("the communicator is null");
  std::unique_lock lock(link_mutex);
  TILEWRIGHT_TRY(mpi.start());
  Topology topology{};
  TILEWRIGHT_TRY(mpi.check(mpi.comm_rank(given, &topology.rank)));
  TILEWRIGHT_TRY(mpi.check(mpi.comm_size(given, &topology.size)));
  TILEWRIGHT_TRY(TeamLayout::check(options, topology.size));

  // This is deliberately leaked on a failure, because MPI may still write to it.
  struct Pending {
    RankInfo info;
    std::vector<RankInfo> infos;
    MpiLibrary::Handle communicator = 0;
    MpiLibrary::Handle request = 0;
  };
  auto* const pending = new Pending{RankInfo::of(options, topology.size),
                                    std::vector<RankInfo>(static_cast<std::size_t>(topology.size))};
  auto& [info, infos, own, request] = *pending;
  TILEWRIGHT_TRY(mpi.check(mpi.comm_idup(given, &own, &request)));
  TILEWRIGHT_TRY(finish(mpi, request, options.wait_limits, lock));
  TILEWRIGHT_TRY(mpi.check(mpi.comm_set_errhandler(own, mpi.errors_return)));
  TILEWRIGHT_TRY(mpi.check(mpi.iallgather(&info, sizeof info, mpi.byte, infos.data(), sizeof info,
                                          mpi.byte, own, &request)));
  TILEWRIGHT_TRY(finish(mpi, request, options.wait_limits, lock));
  const std::unique_ptr<Pending> finished(pending);

  for (int rank = 0; const RankInfo& other : infos) {
    TILEWRIGHT_TRY(check_same_layout(rank, other.layout, info.layout));
    if (other.host == info.host) topology.neighbours.push_back(rank);
    ++rank;
  }
  auto link = std::make_unique<MpiLink>(mpi, own);
  if (std::ssize(topology.neighbours) < topology.size) {
    topology.link = std::move(link);
  } else {
    link->close(true);
  }
  lock.unlock();
  return join(std::move(topology), std::to_string(infos[0].nonce) + " " + std::to_string(info.host),
              options);
}

/// Forms a team of the launcher's whole job through MPI. A library that cannot talk to the launcher
/// makes each process a world of its own, so the world's size is checked against the launcher's.
inline Result<Team> join_world(const LaunchInfo& launched, const TeamOptions& options) {
  if (launched.mpi == MpiFamily::mpich)
    TILEWRIGHT_TRY(check_pmi_server(Environment::of_this_process()));
  const Result<MpiLibrary> mpi = MpiLibrary::bind(MpiObject::load(*launched.mpi));
  TILEWRIGHT_TRY(mpi.status());
  Result<Team> team = join_communicator(*mpi, mpi->comm_world, options);
  if (!team.ok()) return team;
  constexpr std::string_view advice = "; the launcher and the library must be of the same MPI";
  if (launched.size) {
    if (team->size() == *launched.size) return team;
    return comm_error("the launcher started ", *launched.size, " ranks, but the MPI library sees ",
                      team->size(), advice);
  }
  const bool is_alone = launched.least_size == 1 && mpi->abi() != MpiAbi::open_mpi;
  if (team->size() > 1 || is_alone) return team;
  return comm_error("the MPI library sees none of the launcher's other ranks", advice);
}

}  // namespace detail

/// Forms a team of the ranks that a launcher such as `tilewright launch`, torchrun, mpirun or srun
/// started. The team has one rank only if nothing in the environment suggests others. MPI is loaded
/// only if `options.host` is set, or if the launcher does not say that all ranks are on one host.
inline Result<Team> team_from_env(const TeamOptions& options = {}) {
  using detail::HostCount;
  const Result<detail::LaunchInfo> launched = detail::read_launch();
  TILEWRIGHT_TRY(launched.status());
  const Index size = launched->size.value_or(launched->least_size);
  TILEWRIGHT_TRY(detail::TeamLayout::check(options, size));
  const HostCount hosts = launched->size == 1    ? HostCount::one
                          : options.host.empty() ? launched->hosts
                                                 : HostCount::several;
  auto watching = [watch = detail::LauncherWatch(launched->launcher)](Result<Team> team) mutable {
    if (team.ok()) detail::TeamAccess::state(*team).launcher = std::move(watch);
    return team;
  };
  if (hosts != HostCount::one && launched->mpi)
    return watching(detail::join_world(*launched, options));

  constexpr std::string_view advice =
      "On every host, install Open MPI (apt install openmpi-bin) or MPICH (apt install mpich), and "
      "start them with mpirun, or with srun --mpi=pmix or --mpi=pmi2";
  if (hosts == HostCount::several)
    return comm_error("the ranks are on several hosts, which needs MPI. ", advice);
  // All ranks create their teams in the same order, so this count gives each team its own name.
  static std::atomic<Index> teams{0};
  Result<Team> team = detail::join(detail::on_one_host(launched->rank, size),
                                   launched->job + " " + std::to_string(teams++), options);
  if (team.ok() || hosts == HostCount::one) return watching(std::move(team));
  return comm_error(team.status().message(), ". Ranks on several hosts need MPI. ", advice);
}

/// Forms a team of a communicator's ranks. Pass `MPI_Comm_c2f(comm)`, or `MPI_Comm_toint(comm)`
/// with MPI 5's standard ABI. The team duplicates the communicator, and must be destroyed before
/// MPI is finalised.
inline Result<Team> team_from_mpi(int communicator, const TeamOptions& options = {}) {
  const std::optional<detail::MpiObject> object = detail::MpiObject::loaded();
  if (!object) return invalid_value("no MPI library is loaded in this process");
  const Result<detail::MpiLibrary> mpi = detail::MpiLibrary::bind(*object);
  TILEWRIGHT_TRY(mpi.status());
  {
    const std::lock_guard lock(detail::link_mutex);
    TILEWRIGHT_TRY(mpi->start());
  }
  return detail::join_communicator(*mpi, mpi->from_number(communicator), options);
}

/// Creates all the ranks of a team in this process. Each must be used by a thread of its own.
inline Result<std::vector<Team>> teams_of_threads(Index size, const TeamOptions& options = {}) {
  TILEWRIGHT_TRY(detail::TeamLayout::check(options, size));
  const auto segment =
      detail::Segment::create(detail::segment_bytes(detail::on_one_host(0, size), options));
  TILEWRIGHT_TRY(segment.status());
  std::vector<Team> teams;
  for (Index rank = 0; rank < size; ++rank) {
    detail::Topology topology = detail::on_one_host(rank, size);
    topology.segment = *segment;
    teams.push_back(detail::TeamAccess::make(std::move(topology), options));
  }
  return teams;
}

}  // namespace tilewright::comm
