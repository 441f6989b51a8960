#pragma once

#include "call.hpp"
#include "tilewright/ops/kv_cache.hpp"

namespace tilewright::python {

/// A KVCache, and the caller's arrays if it is a view of them.
struct Cache {
  ops::KVCache view;
  std::vector<Loan> arrays;

  /// Returns the view for an operator, which a graph may be recording.
  const ops::KVCache& use() const {
    for (const Loan& array : arrays) watch(array);
    return view;
  }
};

/// Converts a tuple of (positions, table, interleaved, offset). The result borrows from `call`.
inline ops::Rope rope_of(Call& call, const nb::tuple& given) {
  return {call.indices(given[0], "positions").values, call.array(given[1], "table"),
          flag_argument(given[2], "interleaved"), integer_argument(given[3], "offset")};
}

}  // namespace tilewright::python
