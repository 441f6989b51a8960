#include "cases/parts.hpp"
#include "tilewright/ops/norm.hpp"
#include "tilewright/ops/rope.hpp"
#include "tilewright/ops/route.hpp"

namespace tilewright::test {
namespace {

// One case in eight is large enough for two threads.

class NormCase final : public Case {
 public:
  NormCase(Draws& draws, const Context& setting, NormKind kind)
      : Case(setting),
        kind_(kind),
        size_(draws.one_in(8) ? 4999 : draws.size(200)),
        x_(input(draws.random(size_ > 200 ? 14 : draws.size(20), size_, draws.among(all_dtypes)),
                 Use::may_be_out)),
        weight_(input(draws.random(1, size_, draws.among(all_dtypes)))),
        bias_(input(draws.random(1, size_, draws.among(all_dtypes)))) {
    gives(x_.rows(), size_, x_.array().dtype());
  }

 private:
  static constexpr f32 eps = 0.01F;

  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::normalize(x_.array(), {kind_, as_vector(weight_), as_vector(bias_), eps},
                          out.array(), std::nullopt, context);
  }

  Row reference(Index row) const override {
    return normalized(row_of(x_, row), kind_ == NormKind::layer, eps) * row_of(weight_, 0) +
           row_of(bias_, 0);
  }

  NormKind kind_;
  Index size_;
  const TestMatrix& x_;
  const TestMatrix& weight_;
  const TestMatrix& bias_;
};

/// The output has the norm of x + residual, and then that sum.
class ResidualNormCase final : public Case {
 public:
  ResidualNormCase(Draws& draws, const Context& setting)
      : Case(setting),
        x_(input(draws.random(draws.size(20), 45, draws.among(all_dtypes)))),
        residual_(input(draws.random(x_.rows(), 45, draws.among(all_dtypes)))) {
    gives(x_.rows(), 90, DType::f32);
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::rms_norm(x_.array(), {}, 0.01F, half_of(out, 0).array(),
                         ops::Residual{residual_.array(), half_of(out, 1).array()}, context);
  }

  Row reference(Index row) const override {
    Row sum = row_of(x_, row) + row_of(residual_, row);
    for (Expected& term : sum) term = {static_cast<f32>(term.value)};
    return joined(normalized(sum, false, 0.01F), sum);
  }

  const TestMatrix& x_;
  const TestMatrix& residual_;
};

class RopeCase final : public Case {
 public:
  RopeCase(Draws& draws, const Context& setting)
      : Case(setting),
        heads_(draws.one_in(8) ? 100 : draws.up_to(3)),
        pairs_(heads_ > 3 ? 24 : draws.size(40)),
        offset_(draws.up_to(4) - 1),
        size_(offset_ + 2 * pairs_ + draws.up_to(3) - 1),
        interleaved_(draws.one_in(2)),
        x_(input(
            draws.random(heads_ > 3 ? 14 : draws.size(20), heads_ * size_, draws.among(all_dtypes)),
            Use::may_be_out)),
        table_(input(draws.random(draws.up_to(9), 2 * pairs_, draws.among(all_dtypes)))),
        positions_(index_list("positions", x_.rows())) {
    for (Index& position : positions_) position = draws.up_to(table_.rows()) - 1;
    gives(x_.rows(), x_.columns(), x_.array().dtype());
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::rope(by_heads(x_, heads_), {positions_, table_.array(), interleaved_, offset_},
                     by_heads(out, heads_), context);
  }

  Row reference(Index token) const override {
    Row row = row_of(x_, token);
    for (Index i = 0; i < heads_ * pairs_; ++i) {
      const Index pair = i % pairs_;
      const Index first = i / pairs_ * size_ + offset_ + (interleaved_ ? 2 * pair : pair);
      Expected& x = nth(row, first);
      Expected& y = nth(row, first + (interleaved_ ? 1 : pairs_));
      const double cosine = table_(at(positions_, token), pair);
      const double sine = table_(at(positions_, token), pairs_ + pair);
      std::tie(x, y) = std::pair(x * Expected{cosine} + y * Expected{-sine},
                                 y * Expected{cosine} + x * Expected{sine});
    }
    return row;
  }

  Index heads_;
  Index pairs_;
  Index offset_;
  Index size_;
  bool interleaved_;
  const TestMatrix& x_;
  const TestMatrix& table_;
  std::vector<Index>& positions_;
};

/// The output is the weights. The call fails if an id is not that of its rank.
class RouteCase final : public Case {
 public:
  RouteCase(Draws& draws, const Context& setting)
      : Case(setting),
        experts_(draws.among(std::array{draws.up_to(9), draws.up_to(70), Index{512}})),
        top_k_(draws.up_to(std::min(experts_, most_choices))),
        sigmoid_(draws.one_in(2)),
        logits_(input(draws.random(draws.size(most_tokens), experts_, draws.among(all_dtypes)))) {
    gives(logits_.rows(), top_k_, DType::f32);
  }

 private:
  static constexpr Index most_tokens = 24;
  static constexpr Index most_choices = 8;

  Status call(const TestMatrix& out, const Context& context) const override {
    std::array<Index, most_tokens * most_choices> memory;
    const auto ids = row_major(memory.data(), logits_.rows(), top_k_);
    TILEWRIGHT_TRY(ops::route(
        logits_.array(), ids, out.matrix(),
        {.scoring = sigmoid_ ? ops::Scoring::sigmoid : ops::Scoring::softmax, .context = context}));
    for (Index i = 0; i < ids.rows() * top_k_; ++i) {
      const Index token = i / top_k_;
      const Index id = ids(token, i % top_k_);
      if (!std::isnan(logits_(token, id)) && rank_of(token, id) != i % top_k_)
        return invalid_value("token ", token, " has expert ", id, " in the wrong place");
    }
    return {};
  }

  Index rank_of(Index token, Index id) const {
    const double own = logits_(token, id);
    Index better = 0;
    for (Index other = 0; other < experts_; ++other)
      better += std::pair(logits_(token, other), id) > std::pair(own, other) ? 1 : 0;
    return better;
  }

  Row reference(Index token) const override {
    Row best = row_of(logits_, token);
    std::ranges::sort(best, std::greater(), &Expected::value);
    best.resize(static_cast<std::size_t>(top_k_));
    double total = 0;
    for (auto& [score, tolerance] : best)
      total += score = sigmoid_ ? 1 / (1 + std::exp(-score)) : std::exp(score);
    return rounded(best * Expected{1 / total}, 0x1p-20);
  }

  Index experts_;
  Index top_k_;
  bool sigmoid_;
  const TestMatrix& logits_;
};

}  // namespace

std::vector<Operator> row_cases() {
  return {{"rms_norm", make<NormCase, NormKind::rms>},
          {"layer_norm", make<NormCase, NormKind::layer>},
          {"norm_with_residual", make<ResidualNormCase>},
          {"rope", make<RopeCase>},
          {"route", make<RouteCase>}};
}

}  // namespace tilewright::test
