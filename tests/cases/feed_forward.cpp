#include "cases/experts.hpp"

namespace tilewright::test {
namespace {

/// ReGLU of norm(x), + bias + residual
class FfnCase final : public LayerCase {
 public:
  FfnCase(Draws& draws, const Context& setting)
      : LayerCase(setting),
        shape_{draws.size(50), draws.size(50), draws.one_in(3) ? 32 : draws.size(50)},
        inner_(draws.one_in(3) ? 128 : draws.size(130)),
        dtype_(draws.among(all_dtypes)),
        x_(input(draws.random(shape_.m, shape_.k, dtype_))),
        network_(expert(draws, shape_.k, inner_, shape_.n, draws.one_in(2) ? dtype_ : DType::bf16)),
        bias_(input(draws.random(1, shape_.n, DType::f32))),
        residual_(
            input(draws.random(shape_.m, shape_.n, draws.among(all_dtypes)), Use::may_be_out)),
        norm_(draws.one_in(3) ? std::optional(Norm{NormKind::layer}) : std::nullopt),
        choice_(draw_fused_choice(draws, setting, 32)) {
    gives(shape_.m, shape_.n, residual_.array().dtype());
  }

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::ffn(x_.array(),
                    {network_.up.weights(), network_.down.weights(), network_.gate.weights()},
                    out.array(),
                    {.activation = ops::Activation::relu,
                     .down_bias = as_vector(bias_),
                     .residual = residual_.array(),
                     .norm = norm_,
                     .context = context,
                     .choice = choice_});
  }

  Row reference(Index token) const override {
    Row x = row_of(x_, token);
    if (norm_) x = rounded(normalized(x, true, norm_->eps), rounding_of(dtype_));
    return through(network_, x, dtype_) + row_of(bias_, 0) + row_of(residual_, token);
  }

  GemmShape shape_;
  Index inner_;
  DType dtype_;
  const TestMatrix& x_;
  Expert network_;
  const TestMatrix& bias_;
  const TestMatrix& residual_;
  std::optional<Norm> norm_;
  FusedChoice choice_;
};

class MoeCase final : public ExpertCase {
 public:
  MoeCase(Draws& draws, const Context& setting) : ExpertCase(draws, setting, 1) {}

 private:
  Status call(const TestMatrix& out, const Context& context) const override {
    return ops::moe(x.array(), layers({0, experts()}), ids(), weights.array(), out.array(),
                    options(context));
  }
};

}  // namespace

std::vector<Operator> feed_forward_cases() {
  return {{"ffn", make<FfnCase>}, {"moe", make<MoeCase>}};
}

}  // namespace tilewright::test
