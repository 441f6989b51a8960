#pragma once

#include "tilewright/dist/clusters.hpp"
#include "tilewright/dist/message_view.hpp"
#include "tilewright/runtime/thread_pool.hpp"

namespace tilewright::dist {

/// The type that rows are narrowed to for a transfer. A rank narrows the rows that it keeps too, so
/// that all ranks see the same values.
enum class Payload : std::uint8_t {
  exact,  ///< Inputs travel in their own type, and results in f32.
  bf16,   ///< Values that would travel in f32 travel in bf16.
  int8,   ///< Values travel as bytes, with a scale for each 64 elements of a row.
};

/// How a distributed operator communicates. All ranks must give the same payload and cluster.
struct Transfer {
  struct Cluster {
    Index rows;     ///< One rank sends another at most this many rows at once.
    Index columns;  ///< This must be a multiple of 64. A MoE always sends whole rows.
  };

  Payload payload = Payload::exact;

  /// This overrules the planner's choice of size. It is reduced if it does not fit a stage.
  std::optional<Cluster> cluster{};

  /// This many workers only communicate, while the rest compute. With 0, all do both in turn.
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

/// Describes the options that all ranks must share, for the statement of a call.
inline std::string describe(const Transfer& transfer) {
  std::string text = transfer.payload == Payload::exact  ? ""
                     : transfer.payload == Payload::bf16 ? ", sent as bf16"
                                                         : ", sent as int8";
  if (const auto& cluster = transfer.cluster)
    text += ", in clusters of " + std::to_string(cluster->rows) + "x" +
            std::to_string(cluster->columns);
  return text;
}

/// What a site does with a cluster, which decides how the cluster may be cut.
enum class Work : std::uint8_t {
  copy,
  take_rows,      ///< The site needs whole rows.
  multiply_rows,  ///< The rows are an operand, so a band of columns is a range of K.
  make_rows,      ///< The rows are a product, so a band of columns is a range of N.
};

/// Chooses the size of the clusters, using only facts that all ranks share. Within a host there is
/// little transfer time to hide, so clusters are as large as suits the caches. Between hosts, the
/// transfer of the first or last cluster cannot be hidden, so clusters are as small as the
/// computation allows.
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

  /// Returns the `forced` or preferred size, reduced so that a message fits its stage.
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
    // An operand's rows are kept whole in scratch memory however narrow the bands are, so their
    // number is limited too.
    cut.height = std::min({cut.height, fitting, work == Work::copy ? fitting : plenty_rows});
    return cut;
  }

 private:
  /// A product gains no speed beyond `plenty_rows`, and is nearly as fast with `enough_rows`.
  static constexpr Index plenty_rows = 1056;
  static constexpr Index enough_rows = 264;

  static constexpr Index kib = 1024;

  /// Returns the target size of a cluster that is multiplied. Between hosts it aims for 16
  /// clusters, or for as few as 4 if they would be so small that the fixed cost of a message
  /// matters. 8 or 32 clusters hide no more.
  Index cluster_bytes(Index all_bytes) const {
    if (!remote_) return 2048 * kib;
    return std::clamp(all_bytes / 16, std::clamp(all_bytes / 4, 4 * kib, 32 * kib), 2048 * kib);
  }

  ClusterSize preferred_size(Work work) const {
    const Index row_bytes = wire_.row_bytes(columns_);
    const auto rows_in = [&](Index bytes) { return std::max<Index>(bytes / row_bytes, 1); };
    if (work == Work::copy) return {height_for(rows_in((remote_ ? 2048 : 512) * kib)), columns_};
    if (!remote_ && work != Work::make_rows) return {height_for(plenty_rows), columns_};

    // Columns are split before rows, because splitting a group's rows would read its weights again.
    const Index bytes = cluster_bytes(tallest_ * row_bytes);
    const Index height =
        std::max(std::min(largest_group_, height_for(remote_ ? enough_rows : plenty_rows)),
                 height_for(std::min(rows_in(bytes), plenty_rows)));
    const Index bands = ceil_div(ceil_div(tallest_ * row_bytes, ceil_div(longest_, height)), bytes);
    // Bands of K are wider than bands of N, because each reads and writes all the sums.
    const Index granule = work == Work::multiply_rows ? 512 : 128;
    return {height, round_up(ceil_div(columns_, bands), granule)};
  }

  /// Returns the height of a message that gives clusters of about `rows` rows from all homes
  /// together.
  Index height_for(Index rows) const { return ceil_div(longest_, ceil_div(tallest_, rows)); }

  const Traffic& traffic_;
  Index columns_;
  WireFormat wire_;
  bool remote_;
  Index message_bytes_;
  Index tallest_ = 1;        ///< No site has more rows than this.
  Index longest_ = 1;        ///< This is the same, but counts only each group's longest stream.
  Index largest_group_ = 1;  ///< No home has more rows than this for one group.
};

}  // namespace detail
}  // namespace tilewright::dist
