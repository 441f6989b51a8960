#include "cases/parts.hpp"
#include "tilewright/ops/grouped_matmul.hpp"

namespace tilewright::test {
namespace {

/// 2 a b + c / 2 + bias, in a batch that shares b.
class MatmulCase final : public Case {
 public:
  MatmulCase(Draws& draws, const Context& setting)
      : Case(setting),
        batch_(draws.up_to(2)),
        shape_{draws.size(24), draws.size(70), draws.size(90)},
        a_(input(draws.random(batch_ * shape_.m, shape_.k, draws.among(all_dtypes)))),
        b_(input(draws.random(shape_.n, shape_.k, draws.among(all_dtypes)))),
        c_(input(draws.random(a_.rows(), shape_.n, draws.among(all_dtypes)), Use::may_be_out)),
        bias_(input(draws.random(1, shape_.n, draws.among(all_dtypes)))),
        choice_(draw_choice(draws, setting)) {
    gives(a_.rows(), shape_.n, c_.array().dtype());
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    const auto batched = [&](const TestMatrix& x) {
      return shaped(x, {batch_, shape_.m}, {x.columns()});
    };
    return ops::matmul(batched(a_), b_.array().transposed(), batched(out),
                       {.c = batched(c_),
                        .alpha = 2,
                        .beta = 0.5,
                        .bias = as_vector(bias_),
                        .execution = {context, choice_}});
  }

  Row reference(Index row) const override {
    const double narrowed = narrowing(setting().resolved_fast_math());
    return times(rounded(rounded(row_of(a_, row), narrowed), narrowed), b_) * Expected{2} +
           row_of(c_, row) * Expected{0.5} + row_of(bias_, 0);
  }

  Index batch_;
  GemmShape shape_;
  const TestMatrix& a_;
  const TestMatrix& b_;
  const TestMatrix& c_;
  const TestMatrix& bias_;
  Choice choice_;
};

/// relu(norm(x) wᵀ + bias) + residual
class LinearCase final : public LayerCase {
 public:
  LinearCase(Draws& draws, const Context& setting)
      : LayerCase(setting),
        shape_{draws.size(40), draws.size(70), draws.one_in(3) ? 64 : draws.size(90)},
        x_(input(draws.random(shape_.m, shape_.k, draws.among(all_dtypes)))),
        w_(layer(draws, shape_.n, shape_.k, draws.among(all_dtypes))),
        bias_(input(draws.random(1, shape_.n, draws.among(all_dtypes)))),
        residual_(
            input(draws.random(shape_.m, shape_.n, draws.among(all_dtypes)), Use::may_be_out)),
        norm_(draws.one_in(3) ? std::optional(Norm{}) : std::nullopt),
        choice_(draw_choice(draws, setting)) {
    gives(shape_.m, shape_.n, residual_.array().dtype());
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::linear(x_.array(), w_.weights(), out.array(),
                       {.bias = as_vector(bias_),
                        .activation = ops::Activation::relu,
                        .residual = residual_.array(),
                        .execution = {context, choice_},
                        .norm = norm_});
  }

  Row reference(Index row) const override {
    Row x = row_of(x_, row);
    if (norm_) x = rounded(normalized(x, false, norm_->eps), rounding_of(x_.array().dtype()));
    return relu(through(w_, x) + row_of(bias_, 0)) + row_of(residual_, row);
  }

  GemmShape shape_;
  const TestMatrix& x_;
  const Layer& w_;
  const TestMatrix& bias_;
  const TestMatrix& residual_;
  std::optional<Norm> norm_;
  Choice choice_;
};

/// Each group of a's rows has its own b and bias.
class GroupedCase final : public Case {
 public:
  GroupedCase(Draws& draws, const Context& setting)
      : Case(setting),
        groups_(draws.size(5)),
        shape_{draws.size(50), draws.size(40), draws.size(70)},
        a_(input(draws.random(shape_.m, shape_.k, draws.among(all_dtypes)))),
        b_(input(draws.random(groups_ * shape_.n, shape_.k, draws.among(all_dtypes)))),
        bias_(input(draws.random(groups_, shape_.n, DType::f32))),
        offs_(index_list("offs", groups_)),
        choice_(draw_choice(draws, setting)) {
    draw_ends(draws, offs_, shape_.m);
    gives(shape_.m, shape_.n, draws.among(all_dtypes));
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::grouped_matmul(a_.array(), shaped(b_, {groups_, shape_.n}, {shape_.k}).transposed(),
                               offs_, out.array(),
                               {.bias = bias_.array(), .execution = {context, choice_}});
  }

  Row reference(Index row) const override {
    const Index group = std::ranges::upper_bound(offs_, row) - offs_.begin();
    if (group == groups_) return Row(static_cast<std::size_t>(shape_.n));
    const double narrowed = narrowing(setting().resolved_fast_math());
    const Row all = times(rounded(rounded(row_of(a_, row), narrowed), narrowed), b_);
    return Row(all.begin() + group * shape_.n, all.begin() + (group + 1) * shape_.n) +
           row_of(bias_, group);
  }

  Index groups_;
  GemmShape shape_;
  const TestMatrix& a_;
  const TestMatrix& b_;
  const TestMatrix& bias_;
  std::vector<Index>& offs_;
  Choice choice_;
};

}  // namespace

std::vector<Operator> product_cases() {
  return {{"matmul", make<MatmulCase>},
          {"linear", make<LinearCase>},
          {"grouped_matmul", make<GroupedCase>}};
}

}  // namespace tilewright::test
