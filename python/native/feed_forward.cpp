// ffn, moe and route. tilewright._ops.feed_forward is their front, and passes the options as a
// dict.

#include "feed_forward.hpp"

#include "call.hpp"
#include "choices.hpp"
#include "module.hpp"
#include "tilewright/ops/route.hpp"

namespace tilewright::python {
namespace {

nb::object ffn(nb::handle x, nb::handle up, nb::handle down, nb::handle gate,
               const nb::dict& given) {
  Call call;
  const AnyArray input = call.array(x, "x");
  const ops::FfnLayers weights{
      call.weights(up, "up"), call.weights(down, "down"),
      gate.is_none() ? std::nullopt : std::optional(call.weights(gate, "gate"))};
  const ops::FfnOptions options = ffn_options(call, given, gate.is_none() ? 1 : 2);
  return output_for(x, input, weights.down.layout(), given).fill([&](const AnyOutput& out) {
    return ops::ffn(input, weights, out, options);
  });
}

nb::object moe(nb::handle x, nb::handle gate_up, nb::handle down, nb::handle up,
               nb::handle topk_ids, nb::handle topk_weights, const nb::dict& given) {
  Call call;
  const AnyArray input = call.array(x, "x");
  const MoeArguments experts(gate_up, down, up);
  const ops::MoeWeights weights = experts.weights();
  check(weights.down.check("down"));
  const Matrix<const Index> ids = call.index_matrix(topk_ids, "topk_ids");
  const AnyArray shares = call.array(topk_weights, "topk_weights");
  const ops::FfnOptions options = ffn_options(call, given, 2);
  return output_for(x, input, weights.down[0].layout(), given).fill([&](const AnyOutput& out) {
    return ops::moe(input, weights, ids, shares, out, options);
  });
}

nb::tuple route(nb::handle logits, nb::handle top_k, const nb::dict& given) {
  Call call;
  const AnyArray input = call.array(logits, "logits");
  const ops::RouteOptions options = route_options(call, given);
  const Index choices = integer_argument(top_k, "top_k");
  if (choices < 1 || choices > input.columns())
    raise(invalid_value("top_k is ", choices, "; it must be from 1 to the ", input.columns(),
                        " experts"));
  ArrayLayout shape = input.layout();
  shape.set(0, choices, 1);
  BorrowedArray ids = new_array(logits, contiguous_like(shape), DType::i32);
  BorrowedArray weights = new_array(logits, contiguous_like(shape), DType::f32);

  const Index tokens = shape.batch_count() * shape.extent(1);
  Graph* const graph = recording_graph();
  std::vector<Index> own(static_cast<std::size_t>(tokens * choices));
  const std::span<Index> chosen = graph != nullptr ? graph->keep(own) : own;
  run_or_record([&] {
    return ops::route(input, row_major(chosen.data(), tokens, choices),
                      row_major(static_cast<f32*>(weights.view.data()), tokens, choices), options);
  });
  copy_integers(IntegerView::of(chosen), {ids.view, false});
  return nb::make_tuple(as_result(logits, std::move(ids)), as_result(logits, std::move(weights)));
}

}  // namespace

void bind_feed_forward(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("_ffn", &ffn, any, any, any, any, any);
  module.def("_moe", &moe, any, any, any, any, any, any, any);
  module.def("_route", &route, any, any, any);
}

}  // namespace tilewright::python
