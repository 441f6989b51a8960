#pragma once

#include "tilewright/ops/aicore_fused.hpp"

// The fused operators of tilewright/ops/dist.hpp on 2 to 8 modelled cards, in the library
// tilewright::aicore. One call has the arguments of every rank. Every time is an estimate.

namespace tilewright::ops::aicore {

enum class Collective : std::uint8_t {
  matmul_all_reduce,
  matmul_reduce_scatter,
  all_gather_matmul,
  all_to_all_grouped_matmul,
  grouped_matmul_all_to_all,
  moe,
};

inline constexpr std::array<std::string_view, 6> collective_names{
    "matmul_all_reduce",         "matmul_reduce_scatter",     "all_gather_matmul",
    "all_to_all_grouped_matmul", "grouped_matmul_all_to_all", "moe"};

Result<Collective> parse_collective(std::string_view name);

/// One rank's arguments, which mean what they do on CPUs. Everything is borrowed.
struct Rank {
  struct Moe {
    MoeWeights weights;
    Matrix<const Index> topk_ids;
    AnyArray topk_weights;
    FfnOptions options{};
  };

  AnyArray x;  ///< [rows, size]

  /// One matrix, or one for each of its experts. `moe` has its own.
  std::span<const LinearWeights> w{};
  std::span<const Index> counts{};

  std::optional<AnyArray> bias{};
  Activation activation = Activation::none;
  std::optional<AnyArray> residual{};
  const epilogue::Program* epilogue = nullptr;

  std::optional<Moe> moe{};
  AnyOutput out{};
};

/// Returns the shape of each rank's `out`, which it does not read.
Result<std::vector<ArrayLayout>> distributed_shapes(Collective collective,
                                                    std::span<const Rank> ranks);

/// Computes every rank's `out`. On an error, nothing has been written.
Result<Run> distributed(Collective collective, std::span<const Rank> ranks,
                        const Settings& settings = {});

/// An operator that is only timed. Every rank has an x of M×K and weights of N×K. For `moe`, N is
/// the intermediate size. The rows go to all experts in equal numbers.
struct DistributedProblem {
  Collective collective;
  GemmShape shape;
  Index ranks;
  Routing routing{};  ///< Its experts are those of one rank.
  Types types{};
};

Result<Run> simulate(const DistributedProblem& problem, const Settings& settings = {});

/// Searches the Communication that the Settings leave open, as `tune` does a product's choices.
Result<Tuned> tune(const DistributedProblem& problem, const Settings& settings = {},
                   double seconds = 5, const std::function<void(double)>& progress = {});

}  // namespace tilewright::ops::aicore
