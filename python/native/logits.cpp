// The reductions of logits. tilewright._ops.logits is their front.

#include "tilewright/ops/logits.hpp"

#include "call.hpp"
#include "module.hpp"
#include "tensors.hpp"

namespace tilewright::python {
namespace {

/// The arguments that the three share. `options` is (bias, softcap, norm, activations).
struct LogitsCall {
  Call call;
  AnyArray x;
  ops::LinearWeights w;
  ops::LogitsOptions options;
  ArrayLayout shape;  ///< The shape of the logits.

  LogitsCall(nb::handle input, nb::handle weights, const nb::tuple& given)
      : x(call.array(input, "x")),
        w(call.weights(weights, "w")),
        options{
            call.optional_array(given[0], "bias"),
            given[1].is_none() ? std::nullopt : std::optional(number_argument(given[1], "softcap")),
            call.norm(given[2]),
            unwrap(ops::parse_activation_format(string_argument(given[3], "activations")))},
        shape(unwrap(ops::linear_shape(x.layout(), w.layout()))) {}

  ArrayLayout rows() const { return contiguous_like(shape.without_axis(0)); }
};

nb::object linear_logsumexp(nb::handle x, nb::handle w, const nb::tuple& options, nb::handle out,
                            nb::handle out_dtype) {
  const LogitsCall given(x, w, options);
  return Output(x, DType::f32, given.rows(), out, out_dtype).fill([&](const AnyOutput& result) {
    return ops::linear_logsumexp(given.x, given.w, result, given.options);
  });
}

nb::object linear_cross_entropy(nb::handle x, nb::handle w, nb::handle targets,
                                nb::handle ignore_index, const nb::tuple& options, nb::handle out,
                                nb::handle out_dtype) {
  LogitsCall given(x, w, options);
  const Indices& read = given.call.indices(targets, "targets");
  const std::string shape = text_of(nb::list(read.shape));
  if (shape != given.rows().shape_text()) {
    raise(invalid_value("targets has shape ", shape, "; it must be ", given.rows().shape_text(),
                        ", which is x's without its last axis"));
  }
  const Index ignored = integer_argument(ignore_index, "ignore_index");
  return Output(x, DType::f32, given.rows(), out, out_dtype).fill([&](const AnyOutput& result) {
    return ops::linear_cross_entropy(given.x, given.w, read.values, result, given.options, ignored);
  });
}

nb::tuple linear_topk(nb::handle x, nb::handle w, nb::handle k, const nb::tuple& options,
                      nb::handle out_dtype) {
  LogitsCall given(x, w, options);
  const Index count = integer_argument(k, "k");
  ArrayLayout shape = given.shape;
  shape.set(0, std::clamp<Index>(count, 0, shape.extent(0)), 1);  // The operator refuses a bad k.
  Output indices(x, DType::i32, contiguous_like(shape), nb::none(), nb::none());
  const nb::object values =
      Output(x, DType::f32, contiguous_like(shape), nb::none(), out_dtype)
          .fill([&](const AnyOutput& result) {
            return ops::linear_topk(given.x, given.w, count, result, indices.view(), given.options);
          });
  const IntegerView narrow{indices.view(), false};
  const nb::object found = std::move(indices).result();
  if (!view_integers(found, "indices")) return nb::make_tuple(values, found);  // It is foreign.
  const nb::object wide = is_tensor(found) ? found.attr("long")() : found.attr("astype")("int64");
  if (recording_graph() != nullptr) {
    given.call.indices(wide, "a result");  // So the graph watches it.
    copy_integers(narrow, *view_integers(wide, "indices"));
  }
  return nb::make_tuple(values, wide);
}

}  // namespace

void bind_logits(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("_linear_logsumexp", &linear_logsumexp, any, any, any, any, any);
  module.def("_linear_cross_entropy", &linear_cross_entropy, any, any, any, any, any, any, any);
  module.def("_linear_topk", &linear_topk, any, any, any, any, any);
}

}  // namespace tilewright::python
