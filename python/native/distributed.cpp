// The operators that are fused with a transfer. tilewright.dist is their front, and passes the
// options as a dict.

#include "feed_forward.hpp"
#include "module.hpp"
#include "team.hpp"

namespace tilewright::python {
namespace {

dist::Payload payload_of(nb::handle given) {
  const std::string_view name = string_argument(given, "payload");
  if (name == "exact") return dist::Payload::exact;
  if (name == "bf16") return dist::Payload::bf16;
  if (name == "int8") return dist::Payload::int8;
  raise(invalid_value("payload is '", name, "'; it must be exact, bf16 or int8"));
}

dist::Transfer transfer_of(const nb::dict& given) {
  dist::Transfer transfer{
      payload_of(given["payload"]), {}, integer_argument(given["comm_workers"], "comm_workers")};
  if (const nb::object cluster = given["cluster"]; !cluster.is_none()) {
    const auto [rows, columns] = pair_argument(cluster, "cluster", "(rows, columns)");
    transfer.cluster = {rows, columns};
  }
  return transfer;
}

/// Converts the options. The epilogue is traced with `products` products.
ops::dist::Options options_of(Call& call, const nb::dict& given, int products) {
  return {.bias = call.optional_array(given["bias"], "bias"),
          .activation = activation_of(given["activation"]),
          .residual = call.optional_array(given["residual"], "residual"),
          .epilogue = call.program(given["epilogue"], products),
          .activations = unwrap(
              ops::parse_activation_format(string_argument(given["activations"], "activations"))),
          .transfer = transfer_of(given)};
}

Index rows_of(const ExpertArgument& w) {
  check(w.weights().check_shapes("w"));
  if (w.rows()) return *w.rows();
  raise(invalid_value("w is an empty list; for no experts it must be an array of [0, N, K]"));
}

/// Makes the outputs of a scatter, and runs it. As in rms_norm, a norm with a residual returns the
/// pair of the norm and the sum.
nb::object scatter(
    Call& call, nb::handle x, DType dtype, const ArrayLayout& shape, const nb::dict& given,
    FunctionRef<Status(const AnyOutput&, const std::optional<dist::Normalized>&)> operate) {
  const nb::object out = given["out"];
  const nb::object residual = given["residual"];
  const nb::object residual_out = given["residual_out"];
  const std::optional<Norm> norm = call.norm(given["norm"]);
  Output output(x, dtype, shape, out, given["out_dtype"]);
  const auto normalized =
      norm ? std::optional(dist::Normalized{*norm, output.view()}) : std::nullopt;
  if (!norm || residual.is_none()) {
    if (!residual_out.is_none())
      raise(invalid_value("residual_out is given; it needs a residual and a norm"));
    return std::move(output).fill(
        [&](const AnyOutput& result) { return operate(result, normalized); });
  }
  Output sum(x, call.array(residual, "residual").dtype(), shape, residual_out, nb::none(),
             Kinds::floats, "residual_out");
  check(tilewright::detail::check_shaped("out", output.view(), shape));
  check(tilewright::detail::check_shaped("residual_out", sum.view(), shape));
  check(tilewright::detail::check_output("residual_out", sum.view(),
                                         {{"x", call.array(x, "x")}, {"out", output.view()}}));
  const nb::object total =
      std::move(sum).fill([&](const AnyOutput& result) { return operate(result, normalized); });
  return nb::make_tuple(std::move(output).result(), total);
}

nb::object matmul_reduce(OpenTeam& open, nb::handle x, nb::handle w, bool for_all,
                         const nb::dict& given) {
  comm::Team& team = *open;
  Call call;
  Call other;  // A Call holds only one program, and this operator has two.
  const OneOrTwo operands(w, "w", given["before"], "`before`");
  const AnyArray input = call.array(x, "x");
  const ops::LinearWeights weights = call.weights(operands.first, "w");
  ops::dist::Options options = options_of(call, given, 1);
  if (operands.count() == 2) options.second_w = call.weights(operands.second, "the second w");
  const epilogue::Program* const before = other.program(given["before"], operands.count());
  const ArrayLayout whole = unwrap(ops::linear_shape(input.layout(), weights.layout()));
  const ArrayLayout shape =
      for_all ? whole : resized(whole, even_part(first_size(input), team.size(), team.rank()).size);
  return scatter(
      call, x, input.dtype(), shape, given, [&](const AnyOutput& out, const auto& normalized) {
        const auto operate =
            for_all ? ops::dist::matmul_all_reduce : ops::dist::matmul_reduce_scatter;
        return operate(team, input, weights, out, options, {before, nullptr, normalized});
      });
}

nb::object grouped_matmul_all_to_all(OpenTeam& open, nb::handle x, nb::handle w,
                                     const nb::dict& given) {
  comm::Team& team = *open;
  Call call;
  Call other;
  const AnyArray input = call.array(x, "x");
  const ExpertArgument experts(w, "w");
  const std::span<const Index> counts = call.index_vector(given["counts"], "counts");
  const ops::dist::Options options = options_of(call, given, 1);
  const epilogue::Program* const after = other.program(given["after"], 1);
  Index rows = 0;
  for (const Index count : counts) {
    if (count < 0 || __builtin_add_overflow(rows, count, &rows))
      raise(invalid_value("counts has ", count, "; each must be a number of rows"));
  }
  return scatter(call, x, input.dtype(), ArrayLayout(std::array{rows, rows_of(experts)}), given,
                 [&](const AnyOutput& out, const auto& normalized) {
                   return ops::dist::grouped_matmul_all_to_all(team, input, experts.weights(),
                                                               counts, out, options,
                                                               {nullptr, after, normalized});
                 });
}

/// Runs a gather, and returns the product, the gathered rows or None, and their counts.
nb::tuple with_gathered(nb::handle x, const AnyArray& input, Index columns, const nb::dict& given,
                        FunctionRef<Status(const dist::Destination&)> operate) {
  const nb::object out = given["out"];
  const nb::object gathered_out = given["gathered_out"];
  const bool keeps =
      flag_argument(given["return_gathered"], "return_gathered") || !gathered_out.is_none();
  std::optional<Output> product;
  std::optional<Output> gathered;
  Arriving arriving;
  arriving.run(
      [&](Index rows) {
        dist::Outputs outputs{product
                                  .emplace(x, input.dtype(), resized(input.layout(), rows, columns),
                                           out, given["out_dtype"])
                                  .view()};
        if (keeps)
          outputs.gathered = gathered
                                 .emplace(x, input.dtype(), resized(input.layout(), rows),
                                          gathered_out, nb::none(), Kinds::floats, "gathered_out")
                                 .view();
        return outputs;
      },
      operate);
  return nb::make_tuple(std::move(*product).result(),
                        keeps ? std::move(*gathered).result() : nb::none(), arriving.counts());
}

nb::tuple all_gather_matmul(OpenTeam& open, nb::handle x, nb::handle w, const nb::dict& given) {
  comm::Team& team = *open;
  Call call;
  const OneOrTwo operands(w, "w", given["epilogue"]);
  const AnyArray input = call.array(x, "x");
  const ops::LinearWeights weights = call.weights(operands.first, "w");
  ops::dist::Options options = options_of(call, given, operands.count());
  if (operands.count() == 2) options.second_w = call.weights(operands.second, "the second w");
  const Index columns = unwrap(ops::linear_shape(input.layout(), weights.layout())).extent(0);
  return with_gathered(x, input, columns, given, [&](const dist::Destination& to) {
    return ops::dist::all_gather_matmul(team, input, weights, to, options);
  });
}

nb::tuple all_to_all_grouped_matmul(OpenTeam& open, nb::handle x, nb::handle w,
                                    const nb::dict& given) {
  comm::Team& team = *open;
  Call call;
  const AnyArray input = call.array(x, "x");
  const ExpertArgument experts(w, "w");
  const std::span<const Index> counts = call.index_vector(given["counts"], "counts");
  const ops::dist::Options options = options_of(call, given, 1);
  return with_gathered(x, input, rows_of(experts), given, [&](const dist::Destination& to) {
    return ops::dist::all_to_all_grouped_matmul(team, input, experts.weights(), counts, to,
                                                options);
  });
}

nb::object expert_parallel_moe(OpenTeam& open, nb::handle x, nb::handle gate_up, nb::handle down,
                               nb::handle up, nb::handle topk_ids, nb::handle topk_weights,
                               const nb::dict& given) {
  comm::Team& team = *open;
  Call call;
  const AnyArray input = call.array(x, "x");
  const MoeArguments experts(gate_up, down, up);
  check(experts.down.weights().check_shapes("down"));
  const Matrix<const Index> ids = call.index_matrix(topk_ids, "topk_ids");
  const AnyArray shares = call.array(topk_weights, "topk_weights");
  const ops::FfnOptions options = ffn_options(call, given, 2);
  const dist::Transfer transfer = transfer_of(given);
  return Output(x, input.dtype(), resized(input.layout(), std::nullopt, experts.down.rows()),
                given["out"], given["out_dtype"])
      .fill([&](const AnyOutput& out) {
        return ops::dist::moe(team, input, experts.weights(), ids, shares, out, options, transfer);
      });
}

}  // namespace

void bind_distributed(nb::module_& module) {
  const auto any = nb::arg().none();
  const nb::arg given;
  module.def("_matmul_reduce", &matmul_reduce, given, any, any, given, given);
  module.def("_all_gather_matmul", &all_gather_matmul, given, any, any, given);
  module.def("_all_to_all_grouped_matmul", &all_to_all_grouped_matmul, given, any, any, given);
  module.def("_grouped_matmul_all_to_all", &grouped_matmul_all_to_all, given, any, any, given);
  module.def("_expert_parallel_moe", &expert_parallel_moe, given, any, any, any, any, any, any,
             given);
}

}  // namespace tilewright::python
