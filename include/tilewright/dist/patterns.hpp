#pragma once

// A pattern says which rows travel between which ranks. Each row has a home, where it lies in an
// ordinary tensor, and one or more sites, which compute on it. A site has its rows in the order of
// its groups of weights, and within a group in the order of their homes. A gather takes rows from
// their homes to their sites, and a scatter takes results back along the same ways.

#include <concepts>
#include <span>
#include <string_view>
#include <vector>

#include "tilewright/core/index.hpp"

namespace tilewright::dist {

/// What the ranks have told each other at the start of a call. Rows count along the first axis.
class Census {
 public:
  /// Of the next rank.
  void add(Index rows, Index groups, std::span<const Index> counts) {
    ranks_.push_back({rows, {all_groups(), groups}, {std::ssize(ends_), std::ssize(counts)}});
    ends_.push_back(0);
    for (const Index count : counts) ends_.push_back(ends_.back() + count);
  }

  int ranks() const { return static_cast<int>(ranks_.size()); }

  /// Those of its tensor at home.
  Index rows(int rank) const { return of(rank).rows; }

  /// The groups of weights that it holds, among those of all the ranks in order.
  Range groups(int rank) const { return of(rank).groups; }
  Index all_groups() const { return ranks_.empty() ? 0 : ranks_.back().groups.end(); }

  /// The rows that one of its pattern's `counts` stands for. Past the last there are none.
  Range counted(int rank, Index number) const {
    const Range counts = of(rank).counts;
    if (number >= counts.size) return {};
    const Index begin = tilewright::detail::nth(ends_, counts.begin + number);
    return {begin, tilewright::detail::nth(ends_, counts.begin + number + 1) - begin};
  }

 private:
  struct Rank {
    Index rows;
    Range groups;
    Range counts;
  };

  const Rank& of(int rank) const { return tilewright::detail::nth(ranks_, rank); }

  std::vector<Rank> ranks_;
  std::vector<Index> ends_;
};

/// The way between two ranks, for one of the site's own groups.
struct Way {
  int home;
  int site;
  Index group;
};

/// `rows(census, way)` gives the rows of the home's tensor that go that way. Every rank asks about
/// every way, and must get the same answers. A pattern may also have `counts`, which the census
/// then has of every rank.
template <class P>
concept Pattern = requires(const P& pattern, const Census& census, Way way) {
  { P::name } -> std::convertible_to<std::string_view>;
  { pattern.rows(census, way) } -> std::same_as<Range>;
};

/// Every site gets every row.
struct AllGather {
  static constexpr std::string_view name = "all_gather";
  static Range rows(const Census& census, Way way) { return {0, census.rows(way.home)}; }
};

/// The rows at home lie in the order of all the sites' groups, and each group has its count of
/// them.
struct AllToAllV {
  static constexpr std::string_view name = "all_to_all";
  std::span<const Index> counts;  ///< Borrowed, so make an operator for each call.

  static Range rows(const Census& census, Way way) {
    return census.counted(way.home, census.groups(way.site).begin + way.group);
  }
};

/// AllGather's ways backwards: every site has a term of each row, and its home adds them up. The
/// rows are dealt evenly, the longer shares first.
struct ReduceScatter : AllGather {
  static constexpr std::string_view name = "reduce_scatter";
};

/// Every rank gets all the sums.
struct AllReduce : ReduceScatter {
  static constexpr std::string_view name = "all_reduce";
};

}  // namespace tilewright::dist
