#pragma once

#include <functional>

#include "tilewright/core/checks.hpp"
#include "tilewright/dist/clusters.hpp"

namespace tilewright::dist::detail {

/// This limits the groups of weights, or experts, that all the ranks hold together.
inline constexpr Index most_groups = 8192;

/// A type-erased reference to a pattern, which must outlive it.
struct AnyPattern {
  template <Pattern P>
  explicit AnyPattern(const P& given)
      : name(P::name),
        rows([&given](const Census& census, Way way) { return given.rows(census, way); }) {
    if constexpr (requires { given.counts; }) counts = given.counts;
  }

  Traffic traffic(const Census& census, Index unit, bool alike = false) const {
    return {census, [&](Way way) { return rows(census, way); }, unit, alike};
  }

  /// Checks that the pattern has a count for every group, and asks `home` only for rows below
  /// `at_home`.
  Status check(const Census& census, int home, Index at_home) const {
    if (counts && std::ssize(*counts) != census.all_groups()) {
      return invalid_value(
          "counts has ", counts->size(), " entries; it must have ", census.all_groups(),
          ", one for each ",
          census.all_groups() == census.ranks() ? "rank" : "of all the ranks' experts");
    }
    for (int site = 0; site < census.ranks(); ++site) {
      for (Index group = 0; group < census.groups(site).size; ++group) {
        const Range sent = rows(census, {home, site, group});
        TILEWRIGHT_TRY(tilewright::detail::check_within("rows", sent, at_home));
      }
    }
    return {};
  }

  /// Checks that `counts` divides up exactly the `rows` of the array called `name`.
  static Status check_counts(std::span<const Index> counts, std::string_view name, Index rows) {
    if (std::ssize(counts) > most_groups)
      return invalid_value("counts has ", counts.size(), " entries; it must have at most ",
                           most_groups);
    Index total = 0;
    for (std::size_t i = 0; i < counts.size(); total += counts[i++]) {
      if (counts[i] < 0 || counts[i] > rows)
        return invalid_value("counts[", i, "] is ", counts[i], "; it must be from 0 to the ", rows,
                             " rows of ", name);
    }
    if (total == rows) return {};
    return invalid_value("counts add up to ", total, "; they must add up to the ", rows,
                         " rows of ", name);
  }

  std::string_view name;
  std::optional<std::span<const Index>> counts{};
  std::function<Range(const Census&, Way)> rows;
};

}  // namespace tilewright::dist::detail
