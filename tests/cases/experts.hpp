#pragma once

#include "cases/parts.hpp"

namespace tilewright::test {

/// Tokens, their routes and the experts, for a MoE on one rank or on several.
class ExpertCase : public LayerCase {
 protected:
  /// The experts are a multiple of `ranks`.
  ExpertCase(Draws& draws, const Context& setting, Index ranks)
      : LayerCase(setting),
        size(draws.one_in(3) ? 32 : draws.size(50)),
        x(input(draws.random(draws.size(30), size, draws.among(all_dtypes)))),
        residual(input(draws.random(x.rows(), size, draws.among(all_dtypes)), Use::may_be_out)),
        weights(input(draws.random(x.rows(), draws.size(3), draws.among(all_dtypes)))),
        ids_(index_list("topk_ids", x.rows() * weights.columns())),
        choice_(draw_fused_choice(draws, setting, 32)) {
    const Index inner = draws.one_in(3) ? 96 : draws.size(80);
    const DType dtype = draws.one_in(2) ? x.array().dtype() : draws.among(all_dtypes);
    for (Index count = ranks * draws.up_to(3); count > 0; --count) {
      const Expert& made = experts_.emplace_back(expert(draws, size, inner, size, dtype));
      gates_.push_back(made.gate.weights());
      ups_.push_back(made.up.weights());
      downs_.push_back(made.down.weights());
    }
    for (Index& id : ids_) id = draws.up_to(experts() + 2) - 2;
    for (Index id = 0; id < experts(); ++id) {
      if (id < experts() / ranks && std::ranges::count(ids_, id) > 0) continue;
      for (Index layer = 0; layer < 3; ++layer) nth(inputs, 3 + 3 * id + layer).use = Use::unshared;
    }
    gives(x.rows(), size, residual.array().dtype());
  }

  Index experts() const { return std::ssize(experts_); }
  Matrix<const Index> ids() const { return row_major(ids_.data(), x.rows(), weights.columns()); }

  ops::MoeWeights layers(Range own) const {
    const auto part = [&](const std::vector<ops::LinearWeights>& all) {
      return ops::ExpertWeights(std::span(all.data() + own.begin, all.data() + own.end()));
    };
    return {part(gates_), part(downs_), part(ups_)};
  }

  ops::FfnOptions options(const Context& context) const {
    return {.activation = ops::Activation::relu,
            .residual = residual.array(),
            .context = context,
            .choice = choice_};
  }

  const Index size;
  const TestMatrix& x;
  const TestMatrix& residual;
  const TestMatrix& weights;

 private:
  Row reference(Index token) const override {
    Row sum(static_cast<std::size_t>(size));
    for (Index choice = 0; choice < weights.columns(); ++choice) {
      const Index id = ids()(token, choice);
      if (id == -1 || id == experts()) continue;
      const Expert& chosen = experts_.at(static_cast<std::size_t>(id));
      sum = sum +
            through(chosen, row_of(x, token), x.array().dtype()) * Expected{weights(token, choice)};
    }
    return sum + row_of(residual, token);
  }

  std::vector<Index>& ids_;
  FusedChoice choice_;
  std::vector<Expert> experts_;
  std::vector<ops::LinearWeights> gates_;
  std::vector<ops::LinearWeights> ups_;
  std::vector<ops::LinearWeights> downs_;
};

}  // namespace tilewright::test
