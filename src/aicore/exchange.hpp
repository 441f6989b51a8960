#pragma once

#include "kernels.hpp"
#include "tilewright/dist/clusters.hpp"

namespace tilewright::ops::aicore::detail {

using tilewright::dist::detail::Traffic;

/// What one rank brings to a gather or a scatter. Everything is borrowed.
struct Side {
  AnyArray x;
  std::span<const ChipWeights> weights;  ///< One for each of its groups.
  AnyOutput out;
  Formula at_site{};  ///< It is applied to the products.
  Formula at_home{};  ///< In a scatter, it is applied to what comes back.

  // These are only for a gather. It sends the `chosen` rows of x, after the norm.
  std::span<const ChipWeights> second{};
  std::optional<std::span<const Index>> chosen{};
  const Norm* norm = nullptr;
};

/// What a home does with the results of a scatter.
enum class Arrival : std::uint8_t { placed, summed, summed_for_all };

/// Which half of a fused operator is recorded. The halves are timed alone, to see how much of the
/// communication the whole hides.
enum class Halves : std::uint8_t { both, products, transfers };

/// Records products that are fused with transfers between cards, cut into the CPU's clusters.
///
/// The cube cores multiply one cluster while the vector cores move another. A card only ever reads
/// its peers' symmetric memory, after a barrier of the team. Each barrier also frees the stage of
/// an earlier cluster. There are three stages, so the cube cores never wait for a barrier that
/// waits for their last cluster.
///
/// If the kernel has fewer cards than there are ranks, the others are taken to keep in step.
class Exchange {
 public:
  /// It may leave out later clusters, so as to record no more than about `budget` operations.
  Exchange(Kernel& kernel, const Settings& settings, Halves halves, double budget);

  /// Sends rows from their homes to their sites, which multiply them. If `has_own_rows`, a site's
  /// rows from its own home are x's, and are multiplied where they lie.
  void gather(const Traffic& traffic, std::span<const Side> sides, bool has_own_rows);

  /// Multiplies rows at their sites, and sends the results home as `wire`.
  void scatter(const Traffic& traffic, std::span<const Side> sides, DType wire, Arrival arrival);

  /// The choices that were made.
  const Communication& communication() const { return chosen_; }

  /// Adds the time of the clusters that were left out.
  void extrapolate(Report& report) const;

 private:
  class Gather;
  class Scatter;

  /// Some rows of a peer's, and where they go.
  struct Chunk {
    Range from;
    Range to;
  };

  /// The steady part of a pipeline, from one barrier to another, and how often it would repeat.
  struct Repeat {
    Range barriers;
    double times;
  };

  /// One array on every card for each stage. Clusters take the stages in turn.
  class Stages {
   public:
    Stages(Kernel& kernel, const std::string& name, int ranks, Index count, DType dtype, Index rows,
           Index columns);

    const AnyOutput& at(Index cluster, Index card) const {
      return nth(arrays_, (cluster + count_) % count_ * ranks_ + card);
    }

    /// Appends a cluster's stage on every card.
    void list(Index cluster, std::vector<AnyArray>& to) const;

   private:
    std::vector<AnyOutput> arrays_;
    Index count_;
    int ranks_;
  };

  bool computes() const { return halves_ != Halves::transfers; }
  bool communicates() const { return halves_ != Halves::products; }

  Index stages(Index clusters) const;
  Index kept_clusters(Index clusters, double operations);
  void note_repeat(Index first_barrier, Index kept, Index clusters);
  Index chunk_rows(Index columns, DType dtype) const;

  /// Deals each peer's chunks to the vector cores, in the order of the swizzle.
  void deal(Index card, const std::vector<std::vector<Chunk>>& chunks,
            FunctionRef<void(model::Worker&, int peer, const Chunk&)> move);

  Kernel& kernel_;
  const Settings& settings_;
  Halves halves_;
  double budget_;
  Communication chosen_;
  std::vector<Index> turns_;  // How many chunks each card has dealt.
  std::vector<Repeat> repeats_;
};

}  // namespace tilewright::ops::aicore::detail
