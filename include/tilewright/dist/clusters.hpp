#pragma once

// The schedule of an exchange between ranks, and its pair of remappers.

#include <utility>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/dist/patterns.hpp"

namespace tilewright::dist::detail {

using tilewright::detail::nth;

/// A pattern's answers, in rows that are numbered across all axes but the last.
class Traffic {
 public:
  /// The first axis has `unit` rows to a step. If the homes are `alike`, they all have the same
  /// rows, and a site has those once.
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

  /// The rows that go one way.
  struct Stream {
    Range at_home;
    Index at_site;
  };

  int ranks() const { return census_.ranks(); }
  Index groups(int site) const { return census_.groups(site).size; }

  /// The extent of the first axis of its tensor.
  Index held(int site) const { return nth(held_, site); }
  Index rows(int site) const { return held(site) * unit_; }

  const Stream& operator[](Way way) const {
    return nth(streams_, (census_.groups(way.site).begin + way.group) * ranks() + way.home);
  }

  /// The most rows that any home has for that group.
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

/// How an exchange is cut into clusters. Every rank must have the same.
struct ClusterSize {
  Index height;  ///< The most rows that one rank sends another in a cluster.
  Index width;   ///< The most columns.
};

/// Rows that follow one another both in this rank's tensor and in a message.
struct Run {
  int peer;
  Index group;  ///< Of the site's own.
  Range rows;
  Index in_message;      ///< Its first row there.
  Index in_operand = 0;  ///< Likewise, if the runs that are not repeated are laid end to end.
};

/// One cluster, as the rank at one end of its ways sees it: where each row of its tensor is in the
/// stage. To send is to read it from left to right, and to receive from right to left.
struct Cluster {
  Range columns;
  std::vector<Run> runs;        ///< In the order of a site's rows.
  std::vector<Range> messages;  ///< For each peer, rows of the stage. Peers may share theirs.
  std::vector<bool> repeated;   ///< For each peer.
  Index rows = 0;               ///< Of the stage.

  /// Whether the run's message is also an earlier peer's.
  bool is_repeated(const Run& run) const { return nth(repeated, run.peer); }
  Range in_stage(const Run& run) const {
    return nth(messages, run.peer).part(run.in_message, run.rows.size);
  }
};

/// Cuts an exchange into clusters, each a band of columns of some rows from every home. So each
/// keeps all the links busy, and its messages are bounded whatever the shape. Groups are kept whole
/// where they fit, as a site reads a group's weights once for each cluster that has rows of it.
///
/// `piece` alone says what is in a message. The remappers at its two ends are both derived
/// from that.
class Clusters {
 public:
  /// `traffic` is borrowed.
  Clusters(const Traffic& traffic, Index columns, ClusterSize cut)
      : traffic_(traffic), columns_(columns), cut_(cut) {
    for (int site = 0; site < traffic.ranks(); ++site) {
      cut_rows(site);
      stripes_ = std::max(stripes_, std::ssize(sites_.back().stripes));
    }
  }

  /// The bands of the same rows follow one another.
  Index count() const { return stripes_ * bands(); }
  Index bands() const { return std::max<Index>(ceil_div(columns_, cut_.width), 1); }
  Index width() const { return cut_.width; }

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
  /// One of the equal parts of what each home has for a group.
  struct Portion {
    Index group;
    Index part;
    Index parts;
  };

  struct Site {
    std::vector<Portion> portions;
    std::vector<Range> stripes;  ///< The portions of each cluster.
  };

  /// The rows of a stream that are in a portion.
  Range piece(Way way, const Portion& portion) const {
    return even_part(traffic_[way].at_home.size, portion.parts, portion.part);
  }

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

  /// Lays the runs that `list` gives end to end in their peers' messages, and those in the stage.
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

    // Messages of one run, which is the same, are laid once.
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
