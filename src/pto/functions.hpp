#pragma once

#include "code.hpp"

namespace tilewright::aicore::pto {

/// What the examples show of a kernel's functions.
class Functions {
 public:
  void add(const Transcript& example);

  /// An epilogue's broadcasts are those that any example had, as a result of one row hides them.
  detail::Broadcasts broadcasts_of(const Transcript::Operation& operation) const;

  /// A number that few examples have depends on the shape.
  bool is_literal(f32 number) const;

 private:
  std::map<int, detail::Broadcasts> broadcasts_;  // By the steps of the epilogue.
  std::map<std::uint32_t, Index> numbers_;        // The examples that have each, by its bits.
  Index examples_ = 0;
};

}  // namespace tilewright::aicore::pto
