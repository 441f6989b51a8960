#include "tilewright/ops/feed_forward.hpp"
#include "experts.hpp"

#include "../planning/planning.hpp"
#include "program_builder.hpp"
#include "tilewright/ffn/device.hpp"
#include "weight_view.hpp"

namespace tilewright::ops {
namespace {

using detail::kept_weights;
using detail::view_of;
using epilogue::Program;
using tilewright::detail::check_matrix;
using tilewright::detail::check_vector;
using tilewright::detail::with_norm;

/// Builds the program for the biases and the activation. With `experts`, each bias has a row for
/// each expert.
Status build_gate(Program& program, const FfnOptions& options, bool gated, Index size,
                  std::optional<Index> experts) {
  if (options.gate_bias && !gated) return invalid_value("gate_bias is given, but there is no gate");
  std::array<Program::Value, max_products> inputs{};
  std::size_t count = 0;
  const auto add_input = [&](std::string_view name, std::optional<AnyArray> bias) {
    Program::Value& input = inputs[count] = program.accumulator(static_cast<int>(count));
    ++count;
    if (!bias) return Status();
    TILEWRIGHT_TRY(experts ? check_matrix(name, *bias, *experts, size)
                           : check_vector(name, *bias, size));
    input = program.call(add, input,
                         program.load(bias->with_layout(bias->layout().with_axis(1)), name));
    return Status();
  };
  if (gated) TILEWRIGHT_TRY(add_input("gate_bias", options.gate_bias));
  TILEWRIGHT_TRY(add_input("up_bias", options.up_bias));

  if (options.gate_function != nullptr) {
    program.then(*options.gate_function, std::span(inputs).first(count));
    return {};
  }
  const Program::Value activated = detail::activated(program, inputs[0], options.activation);
  if (gated) program.call(multiply, activated, inputs[1]);
  return {};
}

}  // namespace

Status ffn(const AnyArray& x, const FfnLayers& weights, const AnyOutput& out,
           const FfnOptions& options) {
  const FeedForwardWeights views{
      view_of(kept_weights(weights.up)), view_of(kept_weights(weights.down)),
      weights.gate ? std::optional(view_of(kept_weights(*weights.gate))) : std::nullopt};
  const detail::FfnPrograms programs(weights, options);
  TILEWRIGHT_TRY(programs.status);
  const Result<FeedForwardSettings> settings = detail::settings_of(options);
  TILEWRIGHT_TRY(settings.status());
  return detail::run_or_record(Ffn<void, detail::Parts>(*settings), with_norm(x, options.norm),
                               views, out, programs.gate, programs.last);
}

Status ExpertWeights::check(std::string_view name) const {
  TILEWRIGHT_TRY(check_shapes(name));
  return count() > 0 ? Status() : invalid_value(name, " has no experts; it must have at least one");
}

Status ExpertWeights::check_shapes(std::string_view name) const {
  if (plain_) {
    TILEWRIGHT_TRY(tilewright::detail::check_array(name, *plain_));
    if (plain_->layout().rank() != 3)
      return invalid_value(name, " has shape ", plain_->layout().shape_text(),
                           "; it must be [experts, N, K]");
  }
  if (count() == 0) return {};
  const ArrayLayout first = (*this)[0].layout();
  for (const LinearWeights& own : list_) {
    if (const ArrayLayout shape = own.layout();
        shape.rank() != 2 || !tilewright::detail::same_shape(shape, first)) {
      return invalid_value(name, "[", &own - list_.data(), "] has shape ", shape.shape_text(),
                           "; each must be a matrix of the first's shape, ", first.shape_text());
    }
  }
  return {};
}

LinearWeights ExpertWeights::operator[](Index expert) const {
  if (!plain_) return list_.data()[expert];
  return with_element(plain_->dtype(), [&]<class T>(T) {
    return LinearWeights(plain_->at<T>({{expert}, {0, plain_->rows()}, {0, plain_->columns()}}));
  });
}

namespace detail {

FfnPrograms::FfnPrograms(const FfnLayers& weights, const FfnOptions& options)
    : status(build_gate(gate, options, weights.gate.has_value(), weights.up.layout().extent(1),
                        std::nullopt)) {
  if (status.ok() && options.down_bias)
    status = check_vector("down_bias", *options.down_bias, weights.down.layout().extent(1));
  ProgramBuilder builder(last);
  builder.add_array("down_bias", options.down_bias);
  builder.add_array("residual", options.residual);
}

MoeCall::MoeCall(const MoeWeights& weights, const FfnOptions& options)
    : weights_(weights), options_(options), status_(build()) {}

Status MoeCall::build() {
  const Index experts = weights_.gate_up.count();
  const auto check = [&](std::string_view name, const ExpertWeights& own) {
    TILEWRIGHT_TRY(own.check_shapes(name));
    if (own.count() == experts) return Status();
    return invalid_value(name, " has ", own.count(), " experts; it must have ", experts,
                         ", as gate_up does");
  };
  TILEWRIGHT_TRY(check("gate_up", weights_.gate_up));
  TILEWRIGHT_TRY(check("down", weights_.down));
  if (weights_.up) TILEWRIGHT_TRY(check("up", *weights_.up));
  ProgramBuilder(last_).add_array("residual", options_.residual);
  if (experts == 0) return {};

  inner_size_ = weights_.down[0].layout().extent(0);
  if (const ArrayLayout fused = weights_.gate_up[0].layout();
      !weights_.up && fused.extent(1) != 2 * inner_size_) {
    return invalid_value("each of gate_up has shape ", fused.shape_text(), "; it must have ",
                         2 * inner_size_, " rows, twice as many as down has columns");
  }
  return build_gate(gate_, options_, true, inner_size_, experts);
}

FeedForwardWeights MoeCall::operator()(Index expert) const {
  const WeightView first = view_of(weights_.gate_up[expert]);
  const WeightView down = view_of(weights_.down[expert]);
  if (weights_.up) return {view_of((*weights_.up)[expert]), down, first};
  return {first.rows({inner_size_, inner_size_}), down, first.rows({0, inner_size_})};
}

}  // namespace detail

Status moe(const AnyArray& x, const MoeWeights& weights, const Matrix<const Index>& topk_ids,
           const AnyArray& topk_weights, const AnyOutput& out, const FfnOptions& options) {
  TILEWRIGHT_TRY(weights.gate_up.check("gate_up"));
  const detail::MoeCall call(weights, options);
  TILEWRIGHT_TRY(call.status());
  const Result<FeedForwardSettings> settings = detail::settings_of(options);
  TILEWRIGHT_TRY(settings.status());
  const auto with = [&](const auto& experts) {
    return detail::run_or_record(Moe<void, detail::Parts>(*settings), with_norm(x, options.norm),
                                 experts, Routes{topk_ids, topk_weights}, out, call.gate(),
                                 call.last());
  };
  if (detail::recording == nullptr) return with(call.experts());

  std::vector<FeedForwardWeights> views;
  for (Index expert = 0; expert < weights.gate_up.count(); ++expert) {
    for (const auto& own :
         {std::optional(weights.gate_up), std::optional(weights.down), weights.up}) {
      if (own) kept_weights((*own)[expert]);
    }
    views.push_back(call(expert));
  }
  const auto look_up = [&all = detail::kept(views)](Index expert) { return all.data()[expert]; };
  return with(
      tilewright::detail::AnyExperts{std::ssize(views), detail::kept(look_up), options.down_bias});
}

}  // namespace tilewright::ops
