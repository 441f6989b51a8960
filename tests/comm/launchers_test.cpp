#include "tilewright/comm/launchers.hpp"

#include <gtest/gtest.h>

#include <sstream>

namespace tilewright::test {
namespace {

using comm::detail::HostCount;
using comm::detail::LaunchInfo;
using comm::detail::MpiFamily;

/// Reads an environment such as "RANK=1 WORLD_SIZE=2". A later assignment replaces an earlier one.
Result<LaunchInfo> launch_with(const std::string& assignments) {
  comm::detail::Environment::Variables variables;
  std::istringstream words(assignments);
  for (std::string word; words >> word;)
    variables[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  return comm::detail::read_launch(comm::detail::Environment(variables));
}

/// Returns the variables of a task of srun, in an allocation of 8 tasks.
std::string slurm_task(int rank, int size, int hosts = 1) {
  return "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_PROCID=" + std::to_string(rank) +
         " SLURM_STEP_NUM_TASKS=" + std::to_string(size) +
         " SLURM_STEP_NUM_NODES=" + std::to_string(hosts) + " ";
}

/// Returns the variables that each launcher sets for rank 1 of 3 on one host.
std::vector<std::string> second_of_three() {
  return {"TILEWRIGHT_JOB=a RANK=1 WORLD_SIZE=3 LOCAL_WORLD_SIZE=3",
          "TORCHELASTIC_RUN_ID=a RANK=1 WORLD_SIZE=3 LOCAL_WORLD_SIZE=3",
          "MASTER_PORT=1 RANK=1 WORLD_SIZE=3 LOCAL_SIZE=3",
          ("PMIX_NAMESPACE=a OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 "
           "OMPI_COMM_WORLD_LOCAL_SIZE=3"),
          "TILEWRIGHT_JOB=a PMI_RANK=1 PMI_SIZE=3 MPI_LOCALNRANKS=3",
          ("TILEWRIGHT_JOB=a MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=3 "
           "MV2_COMM_WORLD_LOCAL_SIZE=3"),
          "HOROVOD_GLOO_RENDEZVOUS_PORT=1 HOROVOD_RANK=1 HOROVOD_SIZE=3 HOROVOD_LOCAL_SIZE=3",
          "FLUX_JOB_ID=a FLUX_TASK_RANK=1 FLUX_JOB_SIZE=3 FLUX_JOB_NNODES=1",
          "PMIX_NAMESPACE=a JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=3 JSM_NAMESPACE_LOCAL_SIZE=3",
          "PALS_APID=a PALS_RANKID=1 PMI_SIZE=3 PALS_LOCAL_SIZE=3",
          "PMI_JOBID=a PMI_RANK=1 PMI_SIZE=3 PMI_LOCAL_SIZE=3",
          slurm_task(1, 3),
          slurm_task(1, 3) + "PMI_RANK=1 PMI_SIZE=3",
          slurm_task(1, 3) + "PMIX_RANK=1",
          slurm_task(1, 3) + "WORLD_SIZE=3 TILEWRIGHT_JOB=a"};
}

void expect_second_of_three(const std::string& variables) {
  SCOPED_TRACE(variables);
  const Result<LaunchInfo> launched = launch_with(variables);
  ASSERT_TRUE(launched.ok()) << launched.status().message();
  EXPECT_EQ(launched->rank, 1);
  EXPECT_EQ(launched->size, 3);
  EXPECT_EQ(launched->hosts, HostCount::one);
}

TEST(Launchers, GiveTheRankAndTheSize) {
  for (const std::string& variables : second_of_three()) expect_second_of_three(variables);
}

TEST(Launchers, AreNotHiddenByAJobOfOneAroundThem) {
  for (const std::string& outer : {slurm_task(0, 1), slurm_task(0, 1) + "PMI_RANK=0 PMI_SIZE=1 "}) {
    for (const std::string& inner : second_of_three()) expect_second_of_three(outer + inner);
  }
  expect_second_of_three("RANK=0 WORLD_SIZE=1 " + slurm_task(1, 3));
}

TEST(Launchers, TheOneInsideATaskOfSrunCounts) {
  expect_second_of_three(slurm_task(0, 2, 2) + "MASTER_PORT=1 RANK=1 WORLD_SIZE=3 LOCAL_SIZE=3");
  expect_second_of_three(slurm_task(0, 2, 2) +
                         "TILEWRIGHT_JOB=a PMI_RANK=1 PMI_SIZE=3 MPI_LOCALNRANKS=3");
}

TEST(Launchers, AProcessWithoutPeersIsAlone) {
  const std::string batch = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 ";
  for (const std::string& variables : std::vector<std::string>{
           "", "SLURM_JOB_ID=7 SLURM_NTASKS=8", batch, batch + "SLURM_STEP_ID=-5",
           batch + "SLURM_STEP_ID=4294967290", slurm_task(0, 1),
           slurm_task(0, 1) + "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0",
           slurm_task(0, 1) + "PMI_RANK=0 PMI_SIZE=1 PMI_FD=9",
           slurm_task(1, 3) + "TILEWRIGHT_JOB=a RANK=0 WORLD_SIZE=1",
           slurm_task(1, 2, 2) + "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1",
           "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1", "WORLD_SIZE=1", "RANK=-1 LOCAL_RANK=-1",
           "RANK=", "LORA_RANK=16 BATCH_SIZE=32", "EMBEDDING_RANK=8 EMBEDDING_SIZE=768",
           "PBS_JOBID=7 PBS_VNODENUM=0", "LSB_JOBID=7"}) {
    const Result<LaunchInfo> launched = launch_with(variables);
    ASSERT_TRUE(launched.ok()) << variables << ": " << launched.status().message();
    EXPECT_EQ(launched->size, 1) << variables;
  }
}

TEST(Launchers, ARankThatCannotFindItsPeersIsRefusedByName) {
  for (const std::string& variables : std::vector<std::string>{
           "RANK=0", "RANK=1", "WORLD_SIZE=2", "LOCAL_RANK=1", "PMI_RANK=0", "PMI_ID=0",
           "PMI_PORT=localhost:1", "PMIX_RANK=0", "PALS_RANKID=0", "ALPS_APP_PE=0",
           "SLURM_PROCID=1", "FLUX_TASK_RANK=0", "OMPI_COMM_WORLD_RANK=0", "HOROVOD_SIZE=2",
           "NEW_WORLD_SIZE=2", "NEW_RANK=0 NEW_SIZE=2", "PMIX_RANK=1 " + slurm_task(0, 1),
           "PMIX_NAMESPACE=other PMIX_RANK=0 " + slurm_task(0, 1)}) {
    const Result<LaunchInfo> launched = launch_with(variables);
    ASSERT_FALSE(launched.ok()) << variables;
    const std::string name = variables.substr(0, variables.find('='));
    EXPECT_TRUE(launched.status().message().starts_with(name + " is "))
        << launched.status().message();
  }
}

TEST(Launchers, HydraOverAPortLeavesTheSizeToMpi) {
  const Result<LaunchInfo> launched =
      launch_with("PMI_PORT=localhost:1 PMI_ID=0 MPI_LOCALNRANKS=2");
  ASSERT_TRUE(launched.ok());
  EXPECT_EQ(launched->size, std::nullopt);
  EXPECT_EQ(launched->least_size, 2);
  EXPECT_EQ(launched->mpi, MpiFamily::mpich);
}

TEST(Launchers, SrunSpansHostsWithTheMpiThatItServes) {
  const std::string task = slurm_task(1, 4, 2);
  EXPECT_EQ(launch_with(task)->hosts, HostCount::several);
  EXPECT_EQ(launch_with(task)->mpi, std::nullopt);
  EXPECT_EQ(launch_with(task + "PMIX_RANK=1")->mpi, MpiFamily::open_mpi);
  EXPECT_EQ(launch_with(task + "PMI_RANK=1 PMI_SIZE=4")->mpi, MpiFamily::mpich);
}

TEST(Launchers, OnlyTheRanksOfOneStepShareAName) {
  const std::string first = slurm_task(0, 2);
  EXPECT_EQ(launch_with(first)->job, launch_with(slurm_task(1, 2))->job);
  EXPECT_NE(launch_with(first)->job, launch_with(first + "SLURM_STEP_ID=1")->job);
  EXPECT_NE(launch_with(first + "SLURM_JOB_ID=71 SLURM_STEP_ID=1")->job,
            launch_with(first + "SLURM_JOB_ID=7 SLURM_STEP_ID=11")->job);
}

}  // namespace
}  // namespace tilewright::test
