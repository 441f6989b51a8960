#pragma once

// A pattern says which rows travel between which ranks. Each row has a home, the rank that holds it
// in an ordinary tensor, and one or more sites, the ranks that compute on it. A site orders its
// rows by group of weights, and within a group by home. A gather sends rows from their homes to
// their sites, and a scatter sends results back along the same ways.

#include <concepts>
#include <span>
#include <string_view>
#include <vector>

#include "tilewright/core/index.hpp"

namespace tilewright::dist {

/// The sizes that the ranks exchange at the start of a call. Rows are counted along the first axis.
class Census {
 public:
  /// Appends the next rank's sizes.
  void add(Index rows, Index groups, std::span<const Index> counts) {
    ranks_.push_back({rows, {all_groups(), groups}, {std::ssize(ends_), std::ssize(counts)}});
    ends_.push_back(0);
    for (const Index count : counts) ends_.push_back(ends_.back() + count);
  }

  int ranks() const { return static_cast<int>(ranks_.size()); }

  /// Returns the number of rows whose home is `rank`.
  Index rows(int rank) const { return of(rank).rows; }

  /// Returns the groups of weights that `rank` holds. Groups are numbered across the team in rank
  /// order.
  Range groups(int rank) const { return of(rank).groups; }
  Index all_groups() const { return ranks_.empty() ? 0 : ranks_.back().groups.end(); }

  /// Returns the rows of `rank` that entry `number` of its pattern's `counts` covers. The range is
  /// empty beyond the last entry.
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

/// The route from a home to one group of a site. `group` counts among the site's own groups.
struct Way {
  int home;
  int site;
  Index group;
};

/// A pattern's `rows(census, way)` returns the rows of the home's tensor that take that way. Every
/// rank asks about every way, and all must get the same answers. If the pattern has a member
/// `counts`, the census includes every rank's counts.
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

/// A home's rows are sorted by the team's groups, and group g gets the next `counts[g]` of them.
struct AllToAllV {
  static constexpr std::string_view name = "all_to_all";
  std::span<const Index> counts;  ///< These are borrowed, so make an operator for each call.

  static Range rows(const Census& census, Way way) {
    return census.counted(way.home, census.groups(way.site).begin + way.group);
  }
};

/// The reverse of AllGather. Every site has a term of each row, and the row's home adds them up.
/// The rows are divided evenly between the homes, and the first ranks get the remainder.
struct ReduceScatter : AllGather {
  static constexpr std::string_view name = "reduce_scatter";
};

/// Every rank gets all the sums.
struct AllReduce : ReduceScatter {
  static constexpr std::string_view name = "all_reduce";
};

}  // namespace tilewright::dist
