#include "tilewright/ops/dist.hpp"

#include "experts.hpp"
#include "program_builder.hpp"
#include "tilewright/distributed.hpp"
#include "weight_view.hpp"

namespace tilewright::ops::dist {
namespace {

namespace parts = tilewright::dist;
using comm::detail::Collective;
using epilogue::Program;
using ops::detail::Parts;
using ops::detail::ProgramBuilder;
using ops::detail::view_of;

/// Views a vector as one column, so that its elements are rows. Other arrays are unchanged.
template <class T>
tilewright::Array<T> with_rows(const tilewright::Array<T>& array) {
  return array.layout().rank() == 1 ? array.with_layout(array.layout().with_axis(0)) : array;
}

/// Drops axes of size 1, so that the ranks can divide an array with one long axis evenly.
template <class T>
tilewright::Array<T> squeezed(const tilewright::Array<T>& array) {
  ArrayLayout layout = array.layout();
  for (int axis = layout.rank() - 1; axis >= 0; --axis) {
    if (layout.extent(axis) == 1 && layout.rank() > 1) layout = layout.without_axis(axis);
  }
  return with_rows(array.with_layout(layout));
}

Status check_divisible(const AnyArray& x) {
  TILEWRIGHT_TRY(tilewright::detail::check_array("x", x, tilewright::detail::Kinds::any));
  if (x.layout().rank() > 0) return {};
  return invalid_value("x has no dimensions; it must have one for the ranks to divide");
}

template <class P>
Status reduce(Collective& call, const AnyArray& x, const AnyOutput& out, const Context& context) {
  if (out.dtype() != x.dtype())
    return invalid_type("out is ", name_of(out.dtype()), "; it must be ", name_of(x.dtype()),
                        ", as x is");
  const Transfer transfer;
  const P pattern;
  parts::detail::Exchange exchange(call, transfer, context);
  return parts::detail::Scatter<AllTargets>(
             exchange,
             {parts::detail::AnyPattern(pattern), parts::detail::combine_of<P>, x, nullptr, out,
              tilewright::detail::AnyEpilogue<AllTargets>(acc), std::nullopt})
      .run();
}

template <class P>
Status gather(Team& team, const P& pattern, const AnyArray& x, const Destination& out,
              const Context& context) {
  return comm::detail::call(team, [&](Collective& call) {
    TILEWRIGHT_TRY(check_divisible(x));
    const auto with_same_axes = [&](const Arrivals& arrivals) {
      Result<Outputs> given = out(arrivals);
      if (given.ok() && x.layout().rank() == 1) given->out = with_rows(given->out);
      return given;
    };
    const Transfer transfer;
    parts::detail::Exchange exchange(call, transfer, context);
    return parts::detail::Gather<AllTargets>(exchange, parts::detail::AnyPattern(pattern),
                                             with_rows(x), nullptr)
        .run(with_same_axes);
  });
}

/// Calls `function` with the settings and the weights as the compositions take them, or refuses the
/// call for the whole team.
Status with_weights(Team& team, const LinearWeights& w, const Options& options,
                    FunctionRef<Status(const parts::Settings&, const parts::Weights&)> function) {
  const Result<Execution> tuned = ops::detail::with_default_tuning(options.execution);
  if (!tuned.ok()) return team.refuse(tuned.status());
  return function({options.transfer, *tuned, options.activations},
                  options.second_w ? parts::Weights(view_of(w), view_of(*options.second_w))
                                   : parts::Weights(view_of(w)));
}

Status with_weights(Team& team, const ExpertWeights& w, const Options& options,
                    FunctionRef<Status(const parts::Settings&, const parts::Weights&)> function) {
  const Result<Execution> tuned = ops::detail::with_default_tuning(options.execution);
  if (!tuned.ok()) return team.refuse(tuned.status());
  if (options.second_w)
    return team.refuse(invalid_value("second_w is given; with groups there must be none"));
  if (const Status status = w.check_shapes("w"); !status.ok()) return team.refuse(status);
  if (const auto& bias = options.bias; bias && bias->layout().rank() > 1 &&
                                       (bias->layout().rank() > 2 || bias->rows() != w.count())) {
    return team.refuse(
        invalid_value("bias has shape ", bias->layout().shape_text(),
                      "; it must be [N], or have a row for each of this rank's experts"));
  }
  std::vector<WeightView> groups;
  for (Index expert = 0; expert < w.count(); ++expert) groups.push_back(view_of(w[expert]));
  return function({options.transfer, *tuned, options.activations}, groups);
}

Program terms_of(const Options& options, bool grouped, const std::optional<AnyArray>& residual) {
  std::optional<AnyArray> bias = options.bias;
  if (grouped && bias && bias->layout().rank() == 2)
    bias = bias->with_layout(bias->layout().with_axis(1));
  Program program;
  ProgramBuilder builder(program);
  builder.add_array("bias", bias);
  builder.activate(options.activation);
  builder.add_array("residual", residual);
  builder.finish_with(options.epilogue);
  return program;
}

template <class P>
Status matmul_reduce(Team& team, const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
                     const Options& options, const ScatterOptions& scatter) {
  return with_weights(team, w, options,
                      [&](const parts::Settings& settings, const parts::Weights& weights) {
                        Program after = terms_of(options, false, options.residual);
                        if (scatter.after != nullptr) after.then(*scatter.after);
                        const Program none{};
                        return parts::GemmScatter<P, void, Parts>(settings).run(
                            team, x, weights, out, after,
                            scatter.before != nullptr ? *scatter.before : none, scatter.normalized);
                      });
}

}  // namespace

Status all_reduce(Team& team, const AnyArray& x, const AnyOutput& out, const Context& context) {
  return comm::detail::call(team, [&](Collective& call) {
    TILEWRIGHT_TRY(tilewright::detail::check_array("x", x));
    TILEWRIGHT_TRY(tilewright::detail::check_shaped("out", out, x.layout()));
    return reduce<parts::AllReduce>(call, squeezed(x), squeezed(out), context);
  });
}

Status reduce_scatter(Team& team, const AnyArray& x, const AnyOutput& out, const Context& context) {
  return comm::detail::call(team, [&](Collective& call) {
    TILEWRIGHT_TRY(check_divisible(x));
    return reduce<parts::ReduceScatter>(call, with_rows(x),
                                        x.layout().rank() == 1 ? with_rows(out) : out, context);
  });
}

Status all_gather(Team& team, const AnyArray& x, const Destination& out, const Context& context) {
  return gather(team, parts::AllGather{}, x, out, context);
}

Status all_to_all_v(Team& team, const AnyArray& x, std::span<const Index> counts,
                    const Destination& out, const Context& context) {
  return gather(team, parts::AllToAllV{counts}, x, out, context);
}

Status matmul_reduce_scatter(Team& team, const AnyArray& x, const LinearWeights& w,
                             const AnyOutput& out, const Options& options,
                             const ScatterOptions& scatter) {
  return matmul_reduce<parts::ReduceScatter>(team, x, w, out, options, scatter);
}

Status matmul_all_reduce(Team& team, const AnyArray& x, const LinearWeights& w,
                         const AnyOutput& out, const Options& options,
                         const ScatterOptions& scatter) {
  return matmul_reduce<parts::AllReduce>(team, x, w, out, options, scatter);
}

Status all_gather_matmul(Team& team, const AnyArray& x, const LinearWeights& w,
                         const Destination& out, const Options& options) {
  return with_weights(team, w, options,
                      [&](const parts::Settings& settings, const parts::Weights& weights) {
                        return parts::GatherGemm<parts::AllGather, void, Parts>(settings).run(
                            team, x, weights, out, terms_of(options, false, options.residual));
                      });
}

Status all_to_all_grouped_matmul(Team& team, const AnyArray& x, const ExpertWeights& w,
                                 std::span<const Index> counts, const Destination& out,
                                 const Options& options) {
  return with_weights(team, w, options,
                      [&](const parts::Settings& settings, const parts::Weights& weights) {
                        return parts::GatherGemm<parts::AllToAllV, void, Parts>(settings, {counts})
                            .run(team, x, weights, out, terms_of(options, true, options.residual));
                      });
}

Status grouped_matmul_all_to_all(Team& team, const AnyArray& x, const ExpertWeights& w,
                                 std::span<const Index> counts, const AnyOutput& out,
                                 const Options& options, const ScatterOptions& scatter) {
  return with_weights(team, w, options,
                      [&](const parts::Settings& settings, const parts::Weights& weights) {
                        Program before = terms_of(options, true, std::nullopt);
                        if (scatter.before != nullptr) before.then(*scatter.before);
                        return parts::GemmScatter<parts::AllToAllV, void, Parts>(settings, {counts})
                            .run(team, x, weights, out,
                                 terms_of({.epilogue = scatter.after}, false, options.residual),
                                 before, scatter.normalized);
                      });
}

Status moe(Team& team, const AnyArray& x, const MoeWeights& weights,
           const Matrix<const Index>& topk_ids, const AnyArray& topk_weights, const AnyOutput& out,
           const FfnOptions& options, const Transfer& transfer) {
  const ops::detail::MoeCall call(weights, options);
  if (!call.status().ok()) return team.refuse(call.status());
  const Result<FeedForwardSettings> settings = ops::detail::settings_of(options);
  if (!settings.ok()) return team.refuse(settings.status());
  return parts::ExpertParallel<void, Parts>(transfer, *settings)
      .run(team, tilewright::detail::with_norm(x, options.norm), call.experts(),
           {topk_ids, topk_weights}, out, call.gate(), call.last());
}

}  // namespace tilewright::ops::dist
