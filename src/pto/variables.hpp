#pragma once

#include "rules.hpp"

namespace tilewright::aicore::pto {

/// The variables that the text of one site needs.
struct SiteVariables {
  std::vector<int> holes{};
  int count = -1;    ///< How often it runs. This and `records` belong to its section.
  int records = -1;  ///< Where its first run's record is, if it has any stored variables.
  int kind = -1;     ///< For a choice, the place of the child that runs.
  std::vector<int> stored{};
  bool is_absent = false;  ///< Whether it never runs.
  bool repeats = false;    ///< Whether it may run more than once in a row.
};

/// How one side of a kernel gets each of its numbers.
class Variables {
 public:
  Variables() = default;

  /// Finds rules that hold in all of `runs`.
  Variables(const Outline& outline, std::vector<Runs> runs);

  const Variable& operator[](int number) const { return nth(variables_, number); }
  const SiteVariables& of_site(int site) const { return nth(sites_, site); }

  /// Appends the records of `runs` to the tiling data, and returns where those of the root begin.
  /// It returns nothing if a rule does not hold.
  std::optional<Index> encode(const Outline& outline, std::vector<Runs> runs,
                              std::vector<Index>& data) const;

 private:
  class Solver;

  std::vector<Variable> variables_;
  std::vector<SiteVariables> sites_;
};

}  // namespace tilewright::aicore::pto
