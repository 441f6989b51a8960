#pragma once

#include "tilewright/comm/channel.hpp"
#include "tilewright/runtime/thread_pool.hpp"
#include "tilewright/schedule/clusters.hpp"
#include "tilewright/tile/parcel.hpp"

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
    Index columns;  ///< A multiple of 64. Rows that a gather's compute needs stay whole.
  };

  Payload payload = Payload::exact;

  /// In the planner's place. It is cut down to fit a stage.
  std::optional<Cluster> cluster{};

  /// How many of the workers only communicate, while the rest compute. With 0, all do both in turn.
  Index workers = 0;
};

namespace detail {

using schedule::detail::Cut;
using schedule::detail::Traffic;
using tile::detail::Wire;

inline Status check_transfer(const Transfer& transfer) {
  if (transfer.workers < 0 || transfer.workers > max_threads / 2)
    return invalid_value("comm_workers is ", transfer.workers, "; it must be from 0 to ",
                         max_threads / 2);
  const auto& cluster = transfer.cluster;
  if (!cluster ||
      (cluster->rows > 0 && cluster->columns > 0 && cluster->columns % Wire::group == 0))
    return {};
  return invalid_value("the cluster is ", cluster->rows, "x", cluster->columns,
                       "; its sizes must be positive, and the second a multiple of ", Wire::group);
}

inline Wire wire_for(Payload payload, DType dtype) {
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

/// What is done with a cluster at its host.
enum class Work : std::uint8_t {
  copy,
  multiply_rows,  ///< Its rows are an operand, and so must be whole.
  make_rows,      ///< They are a product, and a band of them reads only a part of the weights.
};

/// Chooses clusters from what all ranks know alike. Within a host there is little to hide, so they
/// are as large as suits the caches. Between hosts the first or the last one's transfer is not
/// hidden, so they are as many as the compute can bear.
class CutPlanner {
 public:
  CutPlanner(const Traffic& traffic, Index columns, Wire wire, bool spans_hosts,
             Index message_bytes)
      : traffic_(traffic),
        columns_(std::max<Index>(columns, 1)),
        wire_(wire),
        remote_(spans_hosts),
        message_bytes_(message_bytes) {
    for (int host = 0; host < traffic.ranks(); ++host) {
      Index rows = 0;
      Index longest = 0;
      for (Index group = 0; group < traffic.groups(host); ++group) {
        Index most = 0;
        for (int home = 0; home < traffic.ranks(); ++home) {
          const Index size = traffic[{home, host, group}].at_home.size;
          rows += home == 0 || !traffic.homes_are_alike() ? size : 0;
          most = std::max(most, size);
        }
        longest += most;
      }
      tallest_ = std::max(tallest_, rows);
      longest_ = std::max(longest_, longest);
      groups_ = std::max(groups_, traffic.groups(host));
    }
  }

  Result<Cut> choose(Work work, const std::optional<Transfer::Cluster>& forced) const {
    Cut cut = forced ? Cut{forced->rows, forced->columns} : suiting(work);
    if (work == Work::multiply_rows) {
      cut.width = columns_;
    } else {
      cut.width =
          std::min({cut.width, columns_, round_down(message_bytes_ / bytes_of<f32>, Wire::group)});
    }
    const Index fitting = message_bytes_ / wire_.row_bytes(cut.width);
    if (fitting == 0) {
      return invalid_value("a row has ", wire_.row_bytes(cut.width),
                           " bytes; the team's stage_bytes must be at least ", traffic_.ranks(),
                           " times that");
    }
    cut.burst = std::min(cut.burst, fitting);
    cut.head_start = std::min(cut.head_start, fitting * traffic_.ranks());
    return cut;
  }

  /// Whether a head start is worth reading the first group's weights once more.
  bool repays_head_start() const { return remote_ && tallest_ / groups_ >= knob("HS", 64); }

 private:
  static Index knob(const char* name, Index usual) {
    return std::getenv(name) ? std::atol(std::getenv(name)) : usual;
  }
  /// A product of more rows is no faster.
  static constexpr Index plenty_rows = 1056;

  Cut suiting(Work work) const {
    const Index row_bytes = wire_.row_bytes(columns_);
    if (work == Work::copy)
      return {burst_for(std::max<Index>((knob("CB", remote_ ? 2048 : 512) << 10) / row_bytes, 1)),
              columns_};
    if (work == Work::multiply_rows) {
      const Index least = std::min(knob("LR", 128), 2 * ceil_div(tallest_, groups_));
      const Index rows =
          remote_ ? std::clamp(tallest_ / knob("GC", 16), least, plenty_rows) : plenty_rows;
      if (!repays_head_start()) return {burst_for(rows), columns_};
      // What is left is mostly the other ranks'.
      return {burst_for(rows * traffic_.ranks() / (traffic_.ranks() - 1)), columns_, plenty_rows};
    }
    const Index most_bytes = knob("MB", 2048) << 10;
    const Index bytes =
        remote_ ? std::clamp(tallest_ * row_bytes / knob("SC", 16), Index{16} << 10, most_bytes)
                : most_bytes;
    const Index bands = ceil_div(std::min(tallest_, plenty_rows) * row_bytes, bytes);
    return {burst_for(plenty_rows),
            std::max<Index>(round_up(ceil_div(columns_, bands), Wire::group), 128)};
  }

  /// For clusters of about that many rows in all.
  Index burst_for(Index rows) const { return ceil_div(longest_, ceil_div(tallest_, rows)); }

  const Traffic& traffic_;
  Index columns_;
  Wire wire_;
  bool remote_;
  Index message_bytes_;
  Index tallest_ = 1;  ///< The most rows of any host.
  Index longest_ = 1;  ///< Likewise, counting for each group only the home that has most.
  Index groups_ = 1;
};

}  // namespace detail
}  // namespace tilewright::dist
