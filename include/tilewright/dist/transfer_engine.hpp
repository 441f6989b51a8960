#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/comm/team.hpp"
#include "tilewright/dist/clusters.hpp"
#include "tilewright/dist/message_view.hpp"
#include "tilewright/runtime/workers.hpp"

namespace tilewright::dist::detail {

using tilewright::detail::on_target;
using tilewright::detail::Phase;
using tilewright::detail::Tracer;
using tilewright::detail::Workers;

/// One worker's part of a run, together with its place in the message.
struct RunPart {
  const Run& run;
  Range own_rows;  ///< These count from the run's first row.
  Range columns;   ///< These are columns of the tensor.
  MessageView message;

  /// Returns the part's rows in this rank's tensor.
  Range rows() const { return run.rows.part(own_rows.begin, own_rows.size); }

  /// Returns the part's place in this rank's tensor.
  template <class T>
  tile::detail::RowSpan<T> in(const Array<T>& tensor) const {
    return {tensor, rows(), columns};
  }

  /// Returns the part's place in a buffer of whole rows, in which the run begins at row `first`.
  OutputSpan in_rows(const AnyOutput& buffer, Index first) const {
    return {buffer, {first + own_rows.begin, own_rows.size}, columns};
  }

  /// Returns the same for a buffer that has only the cluster's columns.
  OutputSpan in_band(const AnyOutput& buffer, Index first) const {
    return {buffer, {first + own_rows.begin, own_rows.size}, message.columns};
  }
};

/// Sends and receives clusters through one of a team's channels, in order, and divides the copying
/// between workers.
class TransferEngine {
 public:
  using Handle = FunctionRef<void(const RunPart&)>;

  /// How the workers divide a cluster between them.
  enum class Split : std::uint8_t {
    rows,
    distinct_rows,  ///< They divide the rows, and skip the repeated runs.
    columns,        ///< They divide the columns, and each takes the runs in order.
  };

  TransferEngine(comm::detail::Collective& call, int channel, WireFormat wire)
      : call_(call), channel_(nth(call.team().channels, channel)), wire_(wire) {}

  const WireFormat& wire() const { return wire_; }

  /// Waits for a free stage for the cluster's rows. Fill it, and then call `publish`.
  Result<MessageView> claim(const Cluster& cluster) {
    const Result<std::byte*> stage = channel_.claim();
    TILEWRIGHT_TRY(stage.status());
    return MessageView{*stage, wire_, cluster.columns.size, cluster.rows};
  }

  /// Sends the claimed stage. Nothing is sent until all ranks have agreed on the call.
  Status publish(const Cluster& cluster, const Workers& workers) {
    TILEWRIGHT_TRY(call_.confirm());
    const Tracer tracer{workers.timelines};
    tracer.enter(Phase::send);
    const Index row_bytes = wire_.row_bytes(cluster.columns.size);
    Status status = channel_.publish([&](int peer) {
      const Range rows = nth(cluster.messages, peer);
      return Range{rows.begin * row_bytes, rows.size * row_bytes};
    });
    tracer.enter(Phase::wait);
    return status;
  }

  /// Claims a stage, calls `fill` to write each part's message, and publishes the stage.
  Status send(const Cluster& cluster, const Workers& workers, Handle fill) {
    const Result<MessageView> stage = claim(cluster);
    TILEWRIGHT_TRY(stage.status());
    share(cluster, workers, Split::distinct_rows, Phase::send, fill,
          [&](const Run& run) { return stage->slice(cluster.in_stage(run), stage->columns); });
    return publish(cluster, workers);
  }

  /// Waits for the cluster, calls `take` to read each part in place, and releases the senders'
  /// stages.
  Status receive(const Cluster& cluster, const Workers& workers, Split split, Phase phase,
                 Handle take) {
    TILEWRIGHT_TRY(channel_.await());
    const Index width = cluster.columns.size;
    share(cluster, workers, split, phase, take, [&](const Run& run) {
      return message_from(run.peer, width).slice({run.in_message, run.rows.size}, {0, width});
    });
    return channel_.release();
  }

  /// Returns what `peer` sent for the same rows and columns as `part`. Call it only inside `take`.
  MessageView part_from(const RunPart& part, int peer) const {
    return message_from(peer, part.message.width)
        .slice({part.run.in_message + part.own_rows.begin, part.own_rows.size},
               part.message.columns);
  }

 private:
  MessageView message_from(int peer, Index width) const {
    return {channel_.message_from(peer), wire_, width, 0};
  }

  /// Divides the cluster between as many workers as it repays, and calls `handle` for each part.
  /// Unless the order of the runs matters, a rank begins with the next rank's run, so that the
  /// ranks do not all read from the same one at once.
  void share(const Cluster& cluster, const Workers& all, Split split, Phase phase, Handle handle,
             FunctionRef<MessageView(const Run&)> message_of) const {
    constexpr Index elements_worth_a_worker = 1 << 15;
    const auto counts = [&](const Run& run) {
      return split != Split::distinct_rows || !cluster.is_repeated(run);
    };
    const Range width{0, cluster.columns.size};
    Index height = 0;
    for (const Run& run : cluster.runs) height += counts(run) ? run.rows.size : 0;
    if (height * width.size == 0) return;

    const auto count = static_cast<int>(
        std::clamp<Index>(height * width.size / elements_worth_a_worker, 1, all.count));
    const auto is_later = [&](const Run& run) { return run.peer > call_.transport().rank(); };
    const Index start = split == Split::columns
                            ? 0
                            : std::ranges::find_if(cluster.runs, is_later) - cluster.runs.begin();
    const bool by_columns = split == Split::columns || height < count;
    all.first(count).run([&](int worker, Tracer tracer) {
      tracer.enter(phase);
      const Index band =
          by_columns ? round_up(ceil_div(width.size, count), WireFormat::group) : width.size;
      const Range columns = width.part(by_columns ? worker * band : 0, band);
      const Range share = by_columns ? Range{0, height} : even_part(height, count, worker);
      for (Index turn = 0, first = 0; turn < std::ssize(cluster.runs); ++turn) {
        const Run& run = nth(cluster.runs, (start + turn) % std::ssize(cluster.runs));
        if (!counts(run)) continue;
        const Range rows = intersection({share.begin - first, share.size}, {0, run.rows.size});
        first += run.rows.size;
        if (rows.size * columns.size == 0) continue;
        handle({run, rows, cluster.columns.part(columns.begin, columns.size),
                message_of(run).slice(rows, columns)});
      }
    });
  }

  comm::detail::Collective& call_;
  comm::detail::Channel& channel_;
  WireFormat wire_;
};

}  // namespace tilewright::dist::detail
