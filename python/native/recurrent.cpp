// The recurrent operators. tilewright._ops.recurrent is their front.

#include "tilewright/ops/recurrent.hpp"

#include "call.hpp"
#include "module.hpp"

namespace tilewright::python {
namespace {

/// Runs or records an operator whose result is like `given`, which is `values` among its inputs.
/// `shared` is (state, cu_seqlens, out, state_out, out_dtype).
template <class Inputs>
nb::tuple run_recurrent(Status (*operate)(const Inputs&, const AnyOutput&, const AnyOutput&,
                                          const ops::RecurrentOptions&),
                        Call& call, const Inputs& inputs, nb::handle given, const AnyArray& values,
                        DType state_type, const nb::tuple& shared) {
  ops::RecurrentOptions options{.state = call.optional_array(shared[0], "state")};
  if (!shared[1].is_none()) options.cu_seqlens = call.index_vector(shared[1], "cu_seqlens");
  Output state(given, options.state ? options.state->dtype() : state_type,
               unwrap(ops::state_shape(inputs, options)), shared[3], nb::none(), Kinds::floats,
               "state_out");
  const nb::object out =
      Output(given, values.dtype(), contiguous_like(values.layout()), shared[2], shared[4])
          .fill([&](const AnyOutput& result) {
            return operate(inputs, result, state.view(), options);
          });
  return nb::make_tuple(out, std::move(state).result());
}

nb::tuple gated_delta_rule(nb::handle q, nb::handle k, nb::handle v, nb::handle g, nb::handle beta,
                           nb::handle scale, nb::handle qk_l2norm, const nb::tuple& shared) {
  Call call;
  const ops::DeltaRuleInputs inputs{call.array(q, "q"),
                                    call.array(k, "k"),
                                    call.array(v, "v"),
                                    call.array(g, "g"),
                                    call.array(beta, "beta"),
                                    optional_number(scale, "scale"),
                                    flag_argument(qk_l2norm, "qk_l2norm")};
  return run_recurrent(ops::gated_delta_rule, call, inputs, v, inputs.v, DType::f32, shared);
}

nb::tuple ssd_scan(nb::handle x, nb::handle dt, nb::handle a, nb::handle b, nb::handle c,
                   nb::handle d, const nb::tuple& shared) {
  Call call;
  const ops::SsdInputs inputs{call.array(x, "x"), call.array(dt, "dt"),
                              call.array(a, "a"), call.array(b, "b"),
                              call.array(c, "c"), call.optional_array(d, "d")};
  return run_recurrent(ops::ssd_scan, call, inputs, x, inputs.x, DType::f32, shared);
}

nb::tuple causal_conv1d(nb::handle x, nb::handle weight, nb::handle bias, nb::handle activation,
                        const nb::tuple& shared) {
  Call call;
  const ops::ConvolutionInputs inputs{call.array(x, "x"), taps_of(call.array(weight, "weight")),
                                      call.optional_array(bias, "bias"), activation_of(activation)};
  return run_recurrent(ops::causal_conv1d, call, inputs, x, inputs.x, inputs.x.dtype(), shared);
}

}  // namespace

void bind_recurrent(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("_gated_delta_rule", &gated_delta_rule, any, any, any, any, any, any, any, any);
  module.def("_ssd_scan", &ssd_scan, any, any, any, any, any, any, any);
  module.def("_causal_conv1d", &causal_conv1d, any, any, any, any, any);
}

}  // namespace tilewright::python
