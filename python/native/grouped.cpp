// The binding of grouped_matmul.

#include "call.hpp"
#include "choices.hpp"
#include "module.hpp"
#include "tilewright/ops/grouped_matmul.hpp"

namespace tilewright::python {
namespace {

using namespace nb::literals;

bool is_list(nb::handle object) {
  return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object);
}

nb::list multiply_lists(nb::handle a, nb::handle b, nb::handle out, nb::handle out_dtype,
                        const ops::GroupedOptions& options) {
  const nb::tuple lefts(a);
  const auto beside_a = [&](nb::handle list, std::string_view name) {
    if (is_list(list) && nb::len(list) == lefts.size()) return nb::tuple(list);
    raise(invalid_value(name, " must be a list of ", lefts.size(), " matrices, as a is"));
  };
  const nb::tuple rights = beside_a(b, "b");
  const nb::tuple outs = out.is_none() ? nb::tuple() : beside_a(out, "out");

  std::vector<ops::MatrixProduct> products;
  std::vector<nb::object> owners;
  std::vector<Output> outputs;
  for (std::size_t i = 0; i < lefts.size(); ++i) {
    const auto matrix = [&](const nb::tuple& list, const std::string& name) {
      BorrowedArray array = borrow(list[i], name + "[" + std::to_string(i) + "]");
      if (array.view.layout().rank() != 2) {
        raise(invalid_value(name, "[", i, "] has shape ", array.view.layout().shape_text(),
                            "; it must be a matrix"));
      }
      owners.push_back(std::move(array.owner));
      return array.view;
    };
    const AnyArray left = matrix(lefts, "a");
    const AnyArray right = matrix(rights, "b");
    const Output& output = outputs.emplace_back(
        lefts[i], left.dtype(), ArrayLayout(std::array{left.rows(), right.columns()}),
        out.is_none() ? out : nb::handle(outs[i]), out_dtype);
    products.push_back({left, right, output.view()});
  }
  check(without_gil([&] { return ops::grouped_matmul(products, options); }));
  nb::list results;
  for (Output& output : outputs) results.append(std::move(output).result());
  return results;
}

nb::object grouped_matmul(nb::handle a, nb::handle b, nb::handle offs, nb::handle bias,
                          nb::handle activation, nb::handle epilogue, nb::handle out,
                          nb::handle out_dtype, nb::handle schedule, nb::handle pipeline,
                          nb::handle tile, nb::handle swizzle, nb::handle workers,
                          nb::handle stages) {
  if (is_list(a) != offs.is_none()) {
    raise(invalid_value("offs must be given if a is an array, and not if it is a list"));
  }
  if (!is_list(a) && is_list(b))
    raise(invalid_type("b is a list or a tuple; with offs it must be one array"));
  Call call;
  const ChoiceArguments chosen{schedule, pipeline, tile, swizzle, workers, stages};
  const ops::GroupedOptions options{.bias = call.optional_array(bias, "bias"),
                                    .activation = activation_of(activation),
                                    .epilogue = call.program(epilogue, 1),
                                    .execution = {.choice = chosen.choice()}};
  if (is_list(a)) return multiply_lists(a, b, out, out_dtype, options);

  const AnyArray left = call.array(a, "a");
  const AnyArray right = call.array(b, "b");
  const std::span<const Index> ends = call.index_vector(offs, "offs");
  const ArrayLayout shape =
      unwrap(ops::grouped_matmul_shape(left.layout(), right.layout(), std::ssize(ends)));
  return Output(a, left.dtype(), shape, out, out_dtype).fill([&](const AnyOutput& result) {
    return ops::grouped_matmul(left, right, ends, result, options);
  });
}

}  // namespace

void bind_grouped(nb::module_& module) {
  def_with_choice(module, "grouped_matmul", &grouped_matmul,
                  "Products of different shapes in one balanced launch.\n\n"
                  "`offs` are the groups' cumulative ends along T. An `a` of [T, K] and a `b` of\n"
                  "[G, K, N] give [T, N]; [M, T] and [T, N] give [G, M, N]. Without `offs`, two\n"
                  "lists of matrices give a list.",
                  "a"_a.none(), "b"_a.none(), "offs"_a = nb::none(), nb::kw_only(),
                  "bias"_a = nb::none(), "activation"_a = nb::none(), "epilogue"_a = nb::none(),
                  "out"_a = nb::none(), "out_dtype"_a = nb::none());
}

}  // namespace tilewright::python
