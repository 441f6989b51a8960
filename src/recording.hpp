#pragma once

#include "tilewright/device/graph.hpp"
#include "tilewright/ops/matmul.hpp"

// How a ready operator runs, or else adds itself to the graph that is recording on its thread.

namespace tilewright::ops::detail {

using tilewright::detail::recording;

/// Returns `value` itself, or while a graph records, a copy that lasts as long as the graph.
template <class T>
const T& kept(const T& value) {
  return tilewright::detail::kept_by(recording, value);
}

template <class T>
void kept(const T&& value) = delete;

/// Has any recording graph keep packed weights, and so their memory, which views of them point to.
inline LinearWeights kept_weights(const LinearWeights& weights) {
  return weights.packed() != nullptr ? LinearWeights(kept(*weights.packed())) : weights;
}

/// Calls a composition's `run`, or its `record`.
Status run_or_record(const auto& composition, const auto&... arguments) {
  return recording != nullptr ? composition.record(*recording, arguments...)
                              : composition.run(arguments...);
}

/// Checks some indices now, and if a graph is recording, again in each replay. `indices()` gives
/// their GraphArrays. The graph keeps a copy of `check`.
Status check_indices(const auto& indices, const auto& check) {
  return recording != nullptr ? recording->add_check(indices(), check) : check();
}

}  // namespace tilewright::ops::detail
