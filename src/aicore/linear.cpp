#include "../products/linear_call.hpp"
#include "../products/weight_view.hpp"
#include "timed_product.hpp"

namespace tilewright::ops::aicore {
namespace {

/// `call` has the caller's x and out, and any scales of x.
Result<Run> run_linear(ops::detail::ProductCall& call, const LinearWeights& w, Index x_group,
                       const LinearOptions& options, const Settings& settings) {
  detail::require(!options.lora, "lora is not for a chip; add its product with the epilogue");
  detail::require_ok(ops::detail::prepare_linear(call, w, options));
  tilewright::aicore::detail::FusedProduct product{
      .x = {call.a},
      .norm = options.norm ? &*options.norm : nullptr,
      .activations = options.activations,
      .weights = {detail::chip_weights(ops::detail::view_of(w), settings)},
      .out = call.out,
      .formula = detail::formula_of(call.program)};
  if (options.second_w)
    product.second = {detail::chip_weights(ops::detail::view_of(*options.second_w), settings)};
  if (const auto& [scales, zero_points] = call.beside_a; scales) {
    product.x = detail::value_of(tilewright::aicore::detail::activations_of(
        call.a, tilewright::detail::scales_of({call.a, *scales, zero_points, x_group}),
        product.weights[0]));
  }
  return detail::run_request(detail::request_for(std::move(product), settings));
}

}  // namespace

Result<Run> linear(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
                   const LinearOptions& options, const Settings& settings) {
  return tilewright::detail::catching_refusal([&] {
    detail::check_as_on_cpu([&] { return ops::linear(x, w, out, options); });
    ops::detail::ProductCall call(x, out);
    return run_linear(call, w, 0, options, settings);
  });
}

Result<Run> quantized_linear(const QuantizedActivations& x, const LinearWeights& w,
                             const AnyOutput& out, const LinearOptions& options,
                             const Settings& settings) {
  return tilewright::detail::catching_refusal([&] {
    detail::check_as_on_cpu([&] { return ops::quantized_linear(x, w, out, options); });
    ops::detail::ProductCall call(x.values, out);
    call.beside_a = {x.scales, x.zero_points};
    return run_linear(call, w, x.group_size, options, settings);
  });
}

}  // namespace tilewright::ops::aicore
