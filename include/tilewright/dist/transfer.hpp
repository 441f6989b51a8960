#pragma once

#include "tilewright/dist/clusters.hpp"
#include "tilewright/dist/message_view.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright::dist {

/// What rows are narrowed to on their way. A rank's own are too, so that all see the same values.
enum class Payload : std::uint8_t {
  exact,  ///< Inputs travel in their own type, and results in f32.
  bf16,   ///< In place of f32.
  int8,   ///< With a scale for each 64 elements of a row.
};

/// How a distributed operator communicates. All ranks must give the same payload and cluster.
struct Transfer {
  struct Cluster {
    Index rows;     ///< From each rank.
    Index columns;  ///< A multiple of 64. In a MoE, rows stay whole.
  };

  Payload payload = Payload::exact;

  /// In the planner's place. It is cut down to fit a stage.
  std::optional<Cluster> cluster{};

  /// How many of the workers only communicate, while the rest compute. With 0, all do both in turn.
  Index comm_workers = 0;
};

namespace detail {

inline Status check_transfer(const Transfer& transfer) {
  if (transfer.comm_workers < 0 || transfer.comm_workers > max_threads / 2)
    return invalid_value("comm_workers is ", transfer.comm_workers, "; it must be from 0 to ",
                         max_threads / 2);
  const auto& cluster = transfer.cluster;
  if (!cluster ||
      (cluster->rows > 0 && cluster->columns > 0 && cluster->columns % WireFormat::group == 0))
    return {};
  return invalid_value("the cluster is ", cluster->rows, "x", cluster->columns,
                       "; its sizes must be positive, and the second a multiple of ",
                       WireFormat::group);
}

inline WireFormat wire_for(Payload payload, DType dtype) {
  if (payload == Payload::int8) return {DType::i8, true};
  return {payload == Payload::bf16 && dtype == DType::f32 ? DType::bf16 : dtype};
}

/// For the statement of a call.
inline std::string describe(const Transfer& transfer) {
  std::string text = transfer.payload == Payload::exact  ? ""
                     : transfer.payload == Payload::bf16 ? ", sent as bf16"
                                                         : ", sent as int8";
  if (const auto& cluster = transfer.cluster)
    text += ", in clusters of " + std::to_string(cluster->rows) + "x" +
            std::to_string(cluster->columns);
  return text;
}

/// What is done with a cluster at its site.
enum class Work : std::uint8_t {
  copy,
  take_rows,      ///< Its rows must be whole.
  multiply_rows,  ///< They are an operand, and a band of them is a part of K.
  make_rows,      ///< They are a product, and a band of them is a part of N.
};

/// Chooses clusters from what all ranks know alike. Within a host there is little to hide, so they
/// are as large as suits the caches. Between hosts the first or the last one's transfer is not
/// hidden, so they are as many as the compute can bear.
class ClusterPlanner {
 public:
  ClusterPlanner(const Traffic& traffic, Index columns, WireFormat wire, bool spans_hosts,
                 Index message_bytes)
      : traffic_(traffic),
        columns_(std::max<Index>(columns, 1)),
        wire_(wire),
        remote_(spans_hosts),
        message_bytes_(message_bytes) {
    for (int site = 0; site < traffic.ranks(); ++site) {
      Index longest = 0;
      for (Index group = 0; group < traffic.groups(site); ++group) {
        longest += traffic.longest(site, group);
        largest_group_ = std::max(largest_group_, traffic.longest(site, group));
      }
      tallest_ = std::max(tallest_, traffic.rows(site));
      longest_ = std::max(longest_, longest);
    }
  }

  Result<ClusterSize> choose(Work work, const std::optional<Transfer::Cluster>& forced) const {
    ClusterSize cut = forced ? ClusterSize{forced->rows, forced->columns} : preferred_size(work);
    if (work == Work::take_rows) {
      cut.width = columns_;
    } else {
      cut.width = std::min(
          {cut.width, columns_, round_down(message_bytes_ / bytes_of<f32>, WireFormat::group)});
    }
    const Index fitting = message_bytes_ / wire_.row_bytes(cut.width);
    if (fitting == 0) {
      return invalid_value("a row has ", wire_.row_bytes(cut.width),
                           " bytes; the team's stage_bytes must be at least ", traffic_.ranks(),
                           " times that");
    }
    // However narrow the bands, an operand is kept whole in private memory.
    cut.height = std::min({cut.height, fitting, work == Work::copy ? fitting : plenty_rows});
    return cut;
  }

 private:
  /// A product of more rows is no faster, and one of `enough_rows` nearly as fast.
  static constexpr Index plenty_rows = 1056;
  static constexpr Index enough_rows = 264;

  static constexpr Index kib = 1024;

  /// Of a cluster with a product. Between hosts there are 16, or down to 4 while they are so small
  /// that a message's own cost counts.
  Index cluster_bytes(Index all_bytes) const {
    if (!remote_) return 2048 * kib;
    return std::clamp(all_bytes / 16, std::clamp(all_bytes / 4, 4 * kib, 32 * kib), 2048 * kib);
  }

  ClusterSize preferred_size(Work work) const {
    const Index row_bytes = wire_.row_bytes(columns_);
    const auto rows_in = [&](Index bytes) { return std::max<Index>(bytes / row_bytes, 1); };
    if (work == Work::copy) return {height_for(rows_in((remote_ ? 2048 : 512) * kib)), columns_};
    if (!remote_ && work != Work::make_rows) return {height_for(plenty_rows), columns_};

    // To cut a group's rows is to read its weights again, so bands are cut first.
    const Index bytes = cluster_bytes(tallest_ * row_bytes);
    const Index height =
        std::max(std::min(largest_group_, height_for(remote_ ? enough_rows : plenty_rows)),
                 height_for(std::min(rows_in(bytes), plenty_rows)));
    const Index bands = ceil_div(ceil_div(tallest_ * row_bytes, ceil_div(longest_, height)), bytes);
    // Each band of K reads and writes all the sums.
    const Index granule = work == Work::multiply_rows ? 512 : 128;
    return {height, round_up(ceil_div(columns_, bands), granule)};
  }

  /// For clusters of about that many rows in all.
  Index height_for(Index rows) const { return ceil_div(longest_, ceil_div(tallest_, rows)); }

  const Traffic& traffic_;
  Index columns_;
  WireFormat wire_;
  bool remote_;
  Index message_bytes_;
  Index tallest_ = 1;        ///< The most rows of any site.
  Index longest_ = 1;        ///< Likewise, counting for each group only the home that has most.
  Index largest_group_ = 1;  ///< The most that one home has for one group.
};

}  // namespace detail
}  // namespace tilewright::dist
