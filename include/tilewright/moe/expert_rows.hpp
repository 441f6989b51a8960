#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "tilewright/core/tensor.hpp"

namespace tilewright::detail {

/// Sorts a MoE's routes by expert. The rows of each expert's product are the routes that name it,
/// in order.
class ExpertRows {
 public:
  struct Route {
    Index token;
    Index choice;  ///< Which of the token's choices it is.
  };

  /// `ids` is [tokens, choices]. Ids that name no expert are left out.
  ExpertRows(const Matrix<const Index>& ids, Index experts)
      : ends_(static_cast<std::size_t>(experts) + 1),
        tokens_(static_cast<std::size_t>(ids.rows() * ids.columns())),
        choices_(tokens_.size()) {
    sort(ids);
  }

  /// Sorts other ids of the same shape, without allocating.
  void sort(const Matrix<const Index>& ids) {
    const Index experts = std::ssize(ends_) - 1;
    std::fill(ends_.begin(), ends_.end(), 0);
    const auto for_each_route = [&](const auto& function) {
      for (Index token = 0; token < ids.rows() && ids.columns() > 0; ++token) {
        for (Index choice = 0; choice < ids.columns(); ++choice) {
          if (const Index id = ids(token, choice); id >= 0 && id < experts)
            function(id, Route{token, choice});
        }
      }
    };
    for_each_route([&](Index id, Route) { ++nth(ends_, id + 1); });
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    for_each_route([&](Index id, Route route) {
      const Index row = nth(ends_, id)++;
      nth(tokens_, row) = route.token;
      nth(choices_, row) = route.choice;
    });
  }

  Index count(Index expert) const { return nth(ends_, expert) - begin(expert); }

  /// Returns the route at `row`, where the experts' rows are numbered end to end.
  Route operator[](Index row) const { return {nth(tokens_, row), nth(choices_, row)}; }

  /// The token and the choice of every row. Valid ones pad the lists to the number of ids.
  std::span<const Index> tokens() const { return tokens_; }
  std::span<const Index> choices() const { return choices_; }

  /// Cuts the expert's rows evenly into the fewest blocks of at most `most`, and returns one.
  Range block(Index expert, Index block, Index most) const {
    const Range own = even_part(count(expert), ceil_div(count(expert), most), block);
    return {begin(expert) + own.begin, own.size};
  }

 private:
  Index begin(Index expert) const { return expert > 0 ? nth(ends_, expert - 1) : 0; }

  std::vector<Index> ends_;
  std::vector<Index> tokens_;
  std::vector<Index> choices_;
};

}  // namespace tilewright::detail
