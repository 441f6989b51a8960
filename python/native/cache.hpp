#pragma once

#include <memory>

#include "call.hpp"
#include "tilewright/ops/kv_cache.hpp"

namespace tilewright::python {

/// A KVCache, and whatever keeps its memory alive.
struct Cache {
  ops::KVCache view;
  std::shared_ptr<const ops::PagedKVCache> own;
  std::vector<nb::object> arrays;
};

/// Converts a tuple of (positions, table, interleaved, offset). The result borrows from `call`.
inline ops::Rope rope_of(Call& call, const nb::tuple& given) {
  return {call.indices(given[0], "positions").values, call.array(given[1], "table"),
          flag_argument(given[2], "interleaved"), integer_argument(given[3], "offset")};
}

}  // namespace tilewright::python
