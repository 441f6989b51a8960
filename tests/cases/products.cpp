#include "cases/parts.hpp"
#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/grouped_matmul.hpp"
#include "tilewright/ops/logits.hpp"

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
    return product(row_of(a_, row), b_) * Expected{2} + row_of(c_, row) * Expected{0.5} +
           row_of(bias_, 0);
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
    return rectified(through(w_, x) + row_of(bias_, 0)) + row_of(residual_, row);
  }

  GemmShape shape_;
  const TestMatrix& x_;
  const Layer& w_;
  const TestMatrix& bias_;
  const TestMatrix& residual_;
  std::optional<Norm> norm_;
  Choice choice_;
};

/// x wᵀ + (x aᵀ) bᵀ / 2 + residual
class LoraCase final : public LayerCase {
 public:
  LoraCase(Draws& draws, const Context& setting)
      : LayerCase(setting),
        shape_{draws.size(40), draws.size(150), draws.one_in(3) ? 64 : draws.size(90)},
        rank_(draws.size(20)),
        x_(input(draws.random(shape_.m, shape_.k, draws.among(all_dtypes)))),
        w_(layer(draws, shape_.n, shape_.k, draws.among(all_dtypes))),
        a_(layer(draws, rank_, shape_.k, draws.among(all_dtypes))),
        b_(layer(draws, shape_.n, rank_, draws.among(all_dtypes))),
        residual_(
            input(draws.random(shape_.m, shape_.n, draws.among(all_dtypes)), Use::may_be_out)),
        workers_(draws.up_to(3)) {
    gives(shape_.m, shape_.n, residual_.array().dtype());
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::linear(x_.array(), w_.weights(), out.array(),
                       {.residual = residual_.array(),
                        .execution = {context, {.workers = workers_}},
                        .lora = ops::Lora{a_.weights(), b_.weights(), 0.5}});
  }

  Row reference(Index row) const override {
    const Row x = row_of(x_, row);
    return through(w_, x) + through(b_, through(a_, x) * Expected{0.5}) + row_of(residual_, row);
  }

  GemmShape shape_;
  Index rank_;
  const TestMatrix& x_;
  const Layer& w_;
  const Layer& a_;
  const Layer& b_;
  const TestMatrix& residual_;
  Index workers_;
};

/// log Σ exp(x wᵀ + bias), less the target's logit.
class CrossEntropyCase final : public LayerCase {
 public:
  CrossEntropyCase(Draws& draws, const Context& setting)
      : LayerCase(setting),
        shape_{draws.size(20), draws.up_to(70), draws.one_in(3) ? 64 : draws.size(50)},
        x_(input(draws.random(shape_.m, shape_.k, draws.among(all_dtypes)))),
        w_(layer(draws, shape_.n, shape_.k, draws.among(all_dtypes))),
        bias_(input(draws.random(1, shape_.n, draws.among(all_dtypes)))),
        targets_(index_list("targets", shape_.m)) {
    for (Index& target : targets_) target = draws.up_to(shape_.n) - 1;
    gives(shape_.m, 1, draws.among(all_dtypes));
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::linear_cross_entropy(x_.array(), w_.weights(), targets_,
                                     shaped(out, {out.rows()}, {}),
                                     {.bias = as_vector(bias_), .context = context});
  }

  /// The log-sum-exp moves no further than the logit that moves most.
  Row reference(Index row) const override {
    const Row logits = through(w_, row_of(x_, row)) + row_of(bias_, 0);
    double total = 0;
    double tolerance = 0;
    for (const Expected& logit : logits) {
      total += std::exp(logit.value);
      tolerance = std::max(tolerance, logit.tolerance);
    }
    const Expected picked = logits.at(static_cast<std::size_t>(at(targets_, row)));
    return {Expected{std::log(total), tolerance + 2e-6} + picked * Expected{-1}};
  }

  GemmShape shape_;
  const TestMatrix& x_;
  const Layer& w_;
  const TestMatrix& bias_;
  std::vector<Index>& targets_;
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
    const Row all = product(row_of(a_, row), b_);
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

/// Each group is a part of K, and has its own matrix of the output.
class DepthGroupsCase final : public Case {
 public:
  DepthGroupsCase(Draws& draws, const Context& setting)
      : Case(setting),
        shape_{draws.size(20), draws.size(40), draws.size(90)},
        a_(input(draws.random(shape_.m, shape_.k, draws.among(all_dtypes)))),
        b_(input(draws.random(shape_.n, shape_.k, draws.among(all_dtypes)))),
        offs_(index_list("offs", draws.size(4))),
        choice_(draw_choice(draws, setting)) {
    draw_ends(draws, offs_, shape_.k);
    gives(std::ssize(offs_) * shape_.m, shape_.n, draws.among(all_dtypes));
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::grouped_matmul(a_.array(), b_.array().transposed(), offs_,
                               shaped(out, {std::ssize(offs_), shape_.m}, {shape_.n}),
                               {.execution = {context, choice_}});
  }

  Row reference(Index row) const override {
    const Index group = row / shape_.m;
    const Index begin = group > 0 ? at(offs_, group - 1) : 0;
    const Range depth{begin, at(offs_, group) - begin};
    return product(row_of(a_.slice({0, shape_.m}, depth), row % shape_.m),
                   b_.slice({0, shape_.n}, depth));
  }

  GemmShape shape_;
  const TestMatrix& a_;
  const TestMatrix& b_;
  std::vector<Index>& offs_;
  Choice choice_;
};

/// Two products of different depths, whose results lie side by side.
class ListCase final : public Case {
 public:
  ListCase(Draws& draws, const Context& setting)
      : Case(setting), choice_(draw_choice(draws, setting)) {
    const Index m = draws.size(30);
    const Index n = draws.size(40);
    const DType dtype = draws.among(all_dtypes);
    for (const Index k : {draws.size(70), draws.size(20)}) {
      input(draws.random(m, k, dtype));
      input(draws.random(n, k, dtype));
    }
    gives(m, 2 * n, draws.among(all_dtypes));
  }

 private:
  const TestMatrix& a(Index number) const { return nth(inputs, 2 * number).values; }
  const TestMatrix& b(Index number) const { return nth(inputs, 2 * number + 1).values; }

  Status call(const TestMatrix& out, const Context& context) const override {
    const auto one = [&](Index i) {
      return ops::MatrixProduct{a(i).array(), b(i).array().transposed(), half_of(out, i).array()};
    };
    return ops::grouped_matmul(std::array{one(0), one(1)}, {.execution = {context, choice_}});
  }

  Row reference(Index row) const override {
    return joined(product(row_of(a(0), row), b(0)), product(row_of(a(1), row), b(1)));
  }

  Choice choice_;
};

/// x is quantised by a call of its own.
class QuantizedLinearCase final : public Case {
 public:
  QuantizedLinearCase(Draws& draws, const Context& setting)
      : Case(setting),
        x_(input(draws.random(draws.size(most_rows), draws.size(deepest), draws.among(all_dtypes)),
                 Use::unshared)),
        values_(draws.random(draws.size(70), x_.columns(), DType::f32)),
        w_(values_, draws.one_in(2) ? "int8" : "int4"),
        choice_(draw_choice(draws, setting)) {
    gives(x_.rows(), values_.rows(), draws.among(all_dtypes));
  }

 private:
  static constexpr Index most_rows = 30;
  static constexpr Index deepest = 96;

  Status call(const TestMatrix& out, const Context& context) const override {
    // A graph needs these to outlive the call, and several threads may run one case at once.
    thread_local std::array<i8, most_rows * deepest> codes{};
    thread_local std::array<f32, most_rows * deepest / 32> factors{};
    const auto values = array(codes.data(), {x_.rows(), x_.columns()});
    const Array<f32> scales(factors.data(), *ops::activation_scales_shape(x_.array().layout(), 32));
    TILEWRIGHT_TRY(
        ops::quantize_activations(x_.array(), ActivationFormat::int8, 32, values, scales, context));
    return ops::quantized_linear({values, scales, {}, 32}, w_.weights(), out.array(),
                                 {.execution = {context, choice_}});
  }

  Row reference(Index row) const override { return w_.of(row_of(x_, row), 0); }

  const TestMatrix& x_;
  TestMatrix values_;
  Layer w_;
  Choice choice_;
};

}  // namespace

std::vector<Operator> product_cases() {
  return {{"matmul", make<MatmulCase>},
          {"linear", make<LinearCase>},
          {"lora_linear", make<LoraCase>},
          {"linear_cross_entropy", make<CrossEntropyCase>},
          {"grouped_matmul", make<GroupedCase>},
          {.name = "grouped_along_k", .make = make<DepthGroupsCase>, .mixes_rows = true},
          {"grouped_list", make<ListCase>},
          {"quantized_linear", make<QuantizedLinearCase>}};
}

}  // namespace tilewright::test
