#pragma once

// These classes cut an exchange between ranks into clusters, and map rows between tensors and
// messages at both ends. patterns.hpp explains homes, sites and ways.

#include <utility>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/dist/patterns.hpp"

namespace tilewright::dist::detail {

using tilewright::detail::nth;

/// A table of the rows that a pattern sends along every way. Rows are numbered across all axes but
/// the last.
class Traffic {
 public:
  /// One index of the first axis covers `unit` rows. If the homes are `alike`, they all have the
  /// same rows, and a site holds only one copy of them.
  Traffic(const Census& census, FunctionRef<Range(Way)> pattern, Index unit, bool alike = false)
      : census_(census), unit_(unit) {
    streams_.reserve(static_cast<std::size_t>(census.all_groups() * ranks()));
    for (int site = 0; site < ranks(); ++site) {
      Index& held = held_.emplace_back();
      for (Index group = 0; group < groups(site); ++group) {
        for (int home = 0; home < ranks(); ++home) {
          const Range steps = pattern({home, site, group});
          if (alike && home > 0) held -= steps.size;
          streams_.push_back({{steps.begin * unit, steps.size * unit}, held * unit});
          held += steps.size;
        }
      }
    }
  }

  /// The rows that take one way. `at_site` is the position of the first of them in the site's
  /// tensor.
  struct Stream {
    Range at_home;
    Index at_site;
  };

  int ranks() const { return census_.ranks(); }
  Index groups(int site) const { return census_.groups(site).size; }

  /// Returns the extent of the first axis of the site's tensor.
  Index held(int site) const { return nth(held_, site); }
  Index rows(int site) const { return held(site) * unit_; }

  const Stream& operator[](Way way) const {
    return nth(streams_, (census_.groups(way.site).begin + way.group) * ranks() + way.home);
  }

  /// Returns the most rows that any one home sends to that group.
  Index longest(int site, Index group) const {
    Index rows = 0;
    for (int home = 0; home < ranks(); ++home)
      rows = std::max(rows, (*this)[{home, site, group}].at_home.size);
    return rows;
  }

 private:
  const Census& census_;
  Index unit_;
  std::vector<Stream> streams_;
  std::vector<Index> held_;
};

/// The limits on one message of a cluster. Every rank must use the same.
struct ClusterSize {
  Index height;  ///< One rank sends another at most this many rows in a cluster.
  Index width;
};

/// Rows that are consecutive both in this rank's tensor and in a message.
struct Run {
  int peer;
  Index group;  ///< This counts among the site's own groups.
  Range rows;
  Index in_message;      ///< This is the run's first row in the message.
  Index in_operand = 0;  ///< This is its first row when the distinct runs are laid end to end.
};

/// One cluster as either a home or a site sees it. It maps rows of that rank's tensor to rows of
/// the messages, and serves both for sending and for receiving.
struct Cluster {
  Range columns;
  std::vector<Run> runs;        ///< These are in the order of a site's rows.
  std::vector<Range> messages;  ///< These are each peer's rows of the stage, and may coincide.
  std::vector<bool> repeated;   ///< This marks the peers that share an earlier peer's message.
  Index rows = 0;               ///< The stage has this many rows.

  bool is_repeated(const Run& run) const { return nth(repeated, run.peer); }
  Range in_stage(const Run& run) const {
    return nth(messages, run.peer).part(run.in_message, run.rows.size);
  }
};

/// Cuts an exchange into clusters. A cluster is a band of columns of some rows from every home, so
/// it keeps all links busy, and its messages are bounded whatever the shape. A group stays in one
/// cluster if it fits, because a site reads the group's weights once for each cluster that has its
/// rows.
///
/// `at_home` and `at_site` both take a message's rows from `piece`, so the two ends always agree.
class Clusters {
 public:
  /// `traffic` must outlive this object.
  Clusters(const Traffic& traffic, Index columns, ClusterSize cut)
      : traffic_(traffic), columns_(columns), cut_(cut) {
    for (int site = 0; site < traffic.ranks(); ++site) {
      cut_rows(site);
      stripes_ = std::max(stripes_, std::ssize(sites_.back().stripes));
    }
  }

  /// Returns the number of clusters. The bands of the same rows have consecutive numbers.
  Index count() const { return stripes_ * bands(); }
  Index bands() const { return std::max<Index>(ceil_div(columns_, cut_.width), 1); }
  Index width() const { return cut_.width; }

  /// Returns a cluster as `home` sees it, with the sites as its peers.
  Cluster at_home(Index number, int home) const {
    return remap(number, [&](const auto& add) {
      for (int site = 0; site < traffic_.ranks(); ++site) {
        for (const Portion& portion : stripe(site, number)) {
          const Way way{home, site, portion.group};
          const Range own = piece(way, portion);
          add(site, portion.group, Range{traffic_[way].at_home.begin + own.begin, own.size});
        }
      }
    });
  }

  /// Returns a cluster as `site` sees it, with the homes as its peers.
  Cluster at_site(Index number, int site) const {
    return remap(number, [&](const auto& add) {
      for (const Portion& portion : stripe(site, number)) {
        for (int home = 0; home < traffic_.ranks(); ++home) {
          const Way way{home, site, portion.group};
          const Range own = piece(way, portion);
          add(home, portion.group, Range{traffic_[way].at_site + own.begin, own.size});
        }
      }
    });
  }

 private:
  /// One of the `parts` equal parts into which each home's rows for a group are divided.
  struct Portion {
    Index group;
    Index part;
    Index parts;
  };

  /// A site's portions, grouped into stripes. A stripe is the rows of one cluster, across all
  /// bands.
  struct Site {
    std::vector<Portion> portions;
    std::vector<Range> stripes;  ///< Each is a range of `portions`.
  };

  /// Returns the rows of a stream that belong to a portion, counted from the stream's first.
  Range piece(Way way, const Portion& portion) const {
    return even_part(traffic_[way].at_home.size, portion.parts, portion.part);
  }

  /// Packs the site's groups into stripes in order. A group that is too tall for one stripe is
  /// split evenly, and each part gets a stripe of its own.
  void cut_rows(int site) {
    Site& own = sites_.emplace_back();
    Index room = 0;
    const auto add = [&](const Portion& portion, Index rows) {
      if (rows > room) own.stripes.push_back({std::ssize(own.portions), 0});
      room = (rows > room ? cut_.height : room) - rows;
      own.portions.push_back(portion);
      ++own.stripes.back().size;
    };

    for (Index group = 0; group < traffic_.groups(site); ++group) {
      const Index longest = traffic_.longest(site, group);
      const Index parts = ceil_div(longest, cut_.height);
      for (Index part = 0; part < parts; ++part)
        add({group, part, parts}, parts > 1 ? cut_.height : longest);
    }
  }

  std::span<const Portion> stripe(int site, Index number) const {
    const Site& own = nth(sites_, site);
    if (number / bands() >= std::ssize(own.stripes)) return {};
    const Range portions = nth(own.stripes, number / bands());
    return {own.portions.data() + portions.begin, static_cast<std::size_t>(portions.size)};
  }

  /// Builds a cluster from the runs that `list` gives. The runs are laid end to end in their peers'
  /// messages, and the messages end to end in the stage.
  template <class List>
  Cluster remap(Index number, const List& list) const {
    const auto ranks = static_cast<std::size_t>(traffic_.ranks());
    Cluster cluster{Range{0, columns_}.part(number % bands() * cut_.width, cut_.width),
                    {},
                    std::vector<Range>(ranks),
                    std::vector<bool>(ranks)};
    cluster.runs.reserve(ranks);
    list([&](int peer, Index group, Range rows) {
      if (rows.size == 0) return;
      Index& length = nth(cluster.messages, peer).size;
      cluster.runs.push_back({peer, group, rows, length});
      length += rows.size;
    });

    // Peers that get the same single run share one message, as in an all-gather.
    const Run* last = nullptr;
    for (const Run& run : cluster.runs) {
      Range& message = nth(cluster.messages, run.peer);
      if (run.in_message > 0) continue;
      const bool is_whole = run.rows.size == message.size;
      if (is_whole && last != nullptr && last->rows == run.rows) {
        message = nth(cluster.messages, last->peer);
        nth(cluster.repeated, run.peer) = true;
        continue;
      }
      message.begin = std::exchange(cluster.rows, cluster.rows + message.size);
      if (is_whole) last = &run;
    }
    for (Index row = 0; Run & run : cluster.runs) {
      if (!cluster.is_repeated(run)) run.in_operand = std::exchange(row, row + run.rows.size);
    }
    return cluster;
  }

  const Traffic& traffic_;
  Index columns_;
  ClusterSize cut_;
  std::vector<Site> sites_;
  Index stripes_ = 0;
};

}  // namespace tilewright::dist::detail
