#pragma once

#include <set>
#include <span>

#include "code.hpp"

namespace tilewright::aicore::pto {

/// A place in a kernel's text: a statement, or a section of further sites. Each time that its
/// section runs, it runs any number of times in a row.
struct Site {
  int text = -1;
  bool is_section = true;
  std::string name{};  ///< For its loop or its branch.
  std::vector<std::string> holes{};
  std::vector<int> children{};
  Form form = Form::sequence;

  /// A section with many numbers, which seldom runs or seldom differs, has a record of its own.
  /// The numbers of any other site are in its loop's records.
  bool has_records = false;
};

/// One number for each run of a site.
using Column = std::vector<Index>;

/// All the runs of a site, on one core after another.
struct Runs {
  Index count = 0;
  std::vector<Range>
      by_parent{};  ///< Those within each run of its section, unless that is a choice.
  Column chosen{};  ///< For a choice, the place of the child that ran.
  std::vector<Column> holes{};
  std::set<Index> examples{};            ///< Those in which it ran.
  std::set<Index> repeating_examples{};  ///< Those in which it ran twice in a row.
};

/// The tree of a kernel's sites. The root is site 0, and runs once on each core.
class Outline {
 public:
  Outline() = default;

  /// Makes a tree that the Code of every core follows.
  Outline(std::span<const Code> cores, const Vocabulary& vocabulary);

  const Site& operator[](int site) const { return nth(sites_, site); }
  int size() const { return static_cast<int>(sites_.size()); }

  /// Returns the runs of each site, or nothing if some Code does not follow the tree.
  std::optional<std::vector<Runs>> follow(std::span<const Code> cores) const;

 private:
  std::vector<Site> sites_;
};

}  // namespace tilewright::aicore::pto
