#pragma once

#include "tilewright/ffn/block.hpp"
#include "tilewright/moe/expert_rows.hpp"

namespace tilewright {

/// Feed-forward networks of one shape.
template <class Function>
struct Experts {
  Index count;

  /// Returns an expert's FeedForwardWeights by its number. It is called repeatedly, on any worker.
  Function weights;

  std::optional<AnyArray> down_bias{};  ///< [count, output size]
};

template <class Function, class... Bias>
Experts(Index, Function, Bias...) -> Experts<Function>;

/// Where each token goes. Both are [tokens, choices].
struct Routes {
  Matrix<const Index> ids;  ///< An id of -1, or of the number of experts, means no expert.
  AnyArray weights;
};

namespace detail {

using AnyExperts = Experts<FunctionRef<FeedForwardWeights(Index)>>;

/// Starts an expert's results from some `columns` of its bias. Returns false if there is none.
bool start_from_bias(auto& worker, const Tile& results, const AnyExperts& experts, Index expert,
                     Range columns) {
  if (!experts.down_bias) return false;
  worker.assign(results, worker.load(view(*experts.down_bias).rows({expert, 1}).columns(columns)));
  return true;
}

/// Adds the results of some of the sorted routes, times their weights, to their tokens' sums.
void add_results(auto& worker, const Tile& results, const Routes& routes, const ExpertRows& sorted,
                 Range rows, const View<f32>& sums) {
  const IndexList tokens = IndexList(sorted.tokens()).part(rows);
  const Tile weights = worker.gather_columns(worker.gather(view(routes.weights), tokens),
                                             IndexList(sorted.choices()).part(rows));
  worker.scatter_add(sums, tokens, results, weights);
}

inline Status check_route_shapes(const Routes& routes, Index tokens) {
  const auto& [ids, weights] = routes;
  TILEWRIGHT_TRY(check_expert_count("a row of topk_ids", ids.columns()));
  if (ids.rows() == tokens && ids.columns() >= 0)
    return check_matrix("topk_weights", weights, ids.rows(), ids.columns());
  return invalid_value("topk_ids has shape [", ids.rows(), ", ", ids.columns(),
                       "]; it must have a row for each of the ", tokens, " tokens");
}

inline Status check_expert_ids(const Matrix<const Index>& ids, Index experts) {
  for (Index token = 0; token < ids.rows() && ids.columns() > 0; ++token) {
    for (Index choice = 0; choice < ids.columns(); ++choice) {
      if (const Index id = ids(token, choice); id < -1 || id > experts) {
        return invalid_value("topk_ids[", token, ", ", choice, "] is ", id,
                             "; it must be an expert, from 0 to ", experts - 1, ", or else -1 or ",
                             experts, " for none");
      }
    }
  }
  return {};
}

}  // namespace detail

}  // namespace tilewright
