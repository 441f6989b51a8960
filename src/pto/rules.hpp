#pragma once

#include <numeric>

#include "outline.hpp"

namespace tilewright::aicore::pto {

/// A number that may differ in each run of a site.
struct Variable {
  /// `x` is the variable `source`. For `affine` that belongs to the same site. Otherwise it belongs
  /// to the site's section, and `i` counts the runs within that.
  /// Code relies on their order.
  enum class Rule : std::uint8_t {
    stored,     ///< Word `offset` of the run's record in the tiling data.
    constant,   ///< offset
    affine,     ///< offset + scale × x
    invariant,  ///< x
    from,       ///< i ≥ x
    until,      ///< i < x
    between,    ///< x ≤ i < y, where y is the variable after x
    ring,       ///< offset + scale × ((x + step × i) mod period)
    linear,     ///< x + step × i
    clipped,    ///< min(step, x − step × i), which is the size of a piece of x
  };

  /// A count is how often a site runs, a bound is a turn at which that changes, and a pointer is
  /// where its records are, or which child of a choice runs.
  enum class Role : std::uint8_t { number, count, bound, pointer };

  std::string name;
  Role role;
  int site;

  /// Whether so few examples use it that it could follow a rule in them all by chance.
  bool is_rare;

  Rule rule = Rule::stored;
  int source = -1;
  Index offset = 0;
  Index scale = 1;
  Index step = 0;
  Index period = 0;
};

/// The value of a variable in a run that does not use it.
inline constexpr Index unused = std::numeric_limits<Index>::min();

/// What the runs that use a variable have in common.
struct Summary {
  Index uses = 0;
  Index least = 0;
  Index most = 0;
  Index grain = 0;  // All differ by multiples of this.

  explicit Summary(const Column& column) {
    for (const Index value : column) {
      if (value == unused) continue;
      if (uses++ == 0) least = most = value;
      grain = std::gcd(grain, value - least);
      least = std::min(least, value);
      most = std::max(most, value);
    }
  }
};

/// Returns the columns of the sources of a rule from `invariant` on, or nothing if it does not
/// hold.
std::optional<std::array<Column, 2>> fit(const Variable& own, const Column& column,
                                         const Runs& runs);

/// Returns the variable with the simplest such rule that holds, if any does.
std::optional<Variable> with_loop_rule(const Variable& own, const Column& column, const Runs& runs);

/// Makes `source` give `column` by an affine rule, also in the runs that did not use it. Returns
/// false, and changes nothing, if it cannot.
bool unify(const Variable& own, const Column& column, Column& source);

/// Returns the variable with the affine rule that the first runs suggest, if those are evidence
/// enough. Variables of one name are expected to be equal, so they need less.
std::optional<Variable> with_affine_rule(Variable own, const Column& column, const Variable& other,
                                         const Column& source);

}  // namespace tilewright::aicore::pto
