// PackedWeights, and what makes them. tilewright._ops.formats is the front of the loaders.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include "call.hpp"
#include "module.hpp"
#include "tilewright/ops/formats.hpp"

namespace tilewright::python {
namespace {

using namespace nb::literals;

/// Converts one loader's arguments, and keeps them alive.
class Sources {
 public:
  AnyArray array(nb::handle object, std::string_view name, Kinds kinds) {
    return call_.array(object, name, Access::copy, kinds);
  }

  std::optional<AnyArray> zero_points(nb::handle object, std::string_view name) {
    if (object.is_none()) return std::nullopt;
    return array(object, name, Kinds::integers);
  }

  std::span<const Index> groups(nb::handle object, std::string_view name) {
    if (!object.is_none()) groups_ = read_indices(object, name).values;
    return groups_;
  }

  ops::BlockScales block_scales(nb::handle scales, nb::handle zeros,
                                std::pair<Index, Index> block) {
    return {array(scales, "scales", Kinds::floats), zero_points(zeros, "zero_points"), block.first,
            block.second};
  }

 private:
  Call call_;
  std::vector<Index> groups_;
};

template <class Function>
ops::Weights made_by(const Function& function) {
  return unwrap(without_gil(function));
}

ops::Weights pack(nb::handle weight) {
  const BorrowedArray source = borrow(weight, "weight", Access::copy);
  return made_by([&] { return ops::pack(source.view); });
}

ops::Weights quantize(nb::handle weight, nb::handle format, Index group_size) {
  const BorrowedArray source = borrow(weight, "weight", Access::copy);
  const std::string_view name = string_argument(format, "format");
  return made_by([&] { return ops::quantize(source.view, name, group_size); });
}

/// `raw` is a contiguous vector.
ops::Weights pack_gguf(nb::handle raw, nb::handle type, Index n, Index k) {
  const BorrowedArray bytes = borrow(raw, "raw", Access::copy, Kinds::bytes);
  const std::span span(static_cast<const u8*>(bytes.view.data()),
                       static_cast<std::size_t>(bytes.view.columns()));
  const std::string_view name = string_argument(type, "type");
  return made_by([&] { return ops::pack_gguf(span, name, n, k); });
}

ops::Weights pack_int8(nb::handle weight, nb::handle scales, nb::handle zero_points,
                       std::pair<Index, Index> block) {
  Sources sources;
  const AnyArray codes = sources.array(weight, "weight", Kinds::bytes);
  const ops::BlockScales scaling = sources.block_scales(scales, zero_points, block);
  return made_by([&] { return ops::pack_int8(codes, scaling); });
}

ops::Weights pack_fp8(nb::handle weight, nb::handle scales, std::pair<Index, Index> block) {
  Sources sources;
  const AnyArray codes = sources.array(weight, "weight", Kinds::small_floats);
  const ops::BlockScales scaling = sources.block_scales(scales, nb::none(), block);
  return made_by([&] { return ops::pack_fp8(codes, scaling); });
}

ops::Weights pack_mx(nb::handle elements, nb::handle exponents) {
  Sources sources;
  const AnyArray codes = sources.array(elements, "elements", Kinds::any);
  const AnyArray scales = sources.array(exponents, "exponents", Kinds::any);
  return made_by([&] { return ops::pack_mx(codes, scales); });
}

ops::Weights pack_gptq(nb::handle qweight, nb::handle qzeros, nb::handle scales, nb::handle g_idx,
                       Index bits, Index group_size, nb::handle checkpoint_format) {
  Sources sources;
  const ops::GptqTensors tensors{sources.array(qweight, "qweight", Kinds::integers),
                                 sources.array(qzeros, "qzeros", Kinds::integers),
                                 sources.array(scales, "scales", Kinds::floats),
                                 sources.groups(g_idx, "g_idx"),
                                 bits,
                                 group_size,
                                 string_argument(checkpoint_format, "checkpoint_format")};
  return made_by([&] { return ops::pack_gptq(tensors); });
}

ops::Weights pack_awq(nb::handle qweight, nb::handle qzeros, nb::handle scales, Index group_size) {
  Sources sources;
  const ops::AwqTensors tensors{sources.array(qweight, "qweight", Kinds::integers),
                                sources.array(qzeros, "qzeros", Kinds::integers),
                                sources.array(scales, "scales", Kinds::floats), group_size};
  return made_by([&] { return ops::pack_awq(tensors); });
}

ops::Weights pack_compressed_tensors(nb::handle weight, nb::handle scale,
                                     std::pair<Index, Index> shape, nb::handle zero_point,
                                     nb::handle g_idx, Index bits, Index group_size) {
  Sources sources;
  const ops::CompressedTensors tensors{sources.array(weight, "weight", Kinds::integers),
                                       sources.array(scale, "weight_scale", Kinds::floats),
                                       shape.first,
                                       shape.second,
                                       sources.zero_points(zero_point, "weight_zero_point"),
                                       sources.groups(g_idx, "weight_g_idx"),
                                       bits,
                                       group_size};
  return made_by([&] { return ops::pack_compressed_tensors(tensors); });
}

nb::tuple quantize_activations(nb::handle x, nb::handle format, Index group_size) {
  const BorrowedArray input = borrow(x, "x");
  const ArrayLayout& layout = input.view.layout();
  const ActivationFormat parsed =
      unwrap(ops::parse_activation_format(string_argument(format, "format")));
  BorrowedArray scales =
      new_array(x, unwrap(ops::activation_scales_shape(layout, group_size)), DType::f32);
  BorrowedArray values = new_array(x, contiguous_like(layout), DType::i8);
  run_or_record([&] {
    return ops::quantize_activations(input.view, parsed, group_size, values.view.as<i8>(),
                                     scales.view.as<f32>());
  });
  return nb::make_tuple(as_result(x, std::move(values)), as_result(x, std::move(scales)));
}

/// A new float32 NumPy array of `count` rows, which `fill` writes.
template <class Fill>
nb::object unpacked(const ops::Weights& weights, Index count, const Fill& fill) {
  BorrowedArray result =
      new_array(nb::none(), ArrayLayout(std::array{count, weights.k()}), DType::f32);
  run_or_record(
      [&] { return fill(row_major(static_cast<f32*>(result.view.data()), count, weights.k())); });
  return std::move(result.owner);
}

nb::object dequantize(const ops::Weights& weights) {
  return unpacked(weights, weights.n(),
                  [&](const Matrix<f32>& out) { return weights.dequantize(out); });
}

nb::object rows(const ops::Weights& weights, nb::handle ids) {
  Call call;
  const Indices& indices = call.indices(ids, "ids");
  const nb::object flat =
      unpacked(weights, std::ssize(indices.values),
               [&](const Matrix<f32>& out) { return weights.rows(indices.values, out); });
  return flat.attr("reshape")(indices.shape + nb::make_tuple(weights.k()));
}

Range range_of(nb::handle index, Index extent) {
  if (!nb::isinstance<nb::slice>(index)) {
    raise(invalid_type("the index is of type ", class_name(index),
                       "; it must be a slice or two. rows() gives single rows"));
  }
  const auto [begin, end, step, size] =
      nb::cast<nb::slice>(index).compute(static_cast<std::size_t>(extent));
  if (step != 1) raise(invalid_value("the slice has a step of ", step, "; it must be 1"));
  return {begin, static_cast<Index>(size)};
}

ops::Weights slice(const ops::Weights& weights, nb::handle index) {
  const bool both = nb::isinstance<nb::tuple>(index) && nb::len(index) == 2;
  const Range own_rows = range_of(both ? nb::handle(index[0]) : index, weights.n());
  const Range columns = both ? range_of(index[1], weights.k()) : Range{0, weights.k()};
  return made_by([&] { return weights.slice(own_rows, columns); });
}

ops::Weights with_activations(const ops::Weights& weights, const std::string& activations) {
  return unwrap(weights.with_activations(unwrap(ops::parse_activation_format(activations))));
}

nb::tuple shape_of(const ops::Weights& weights) { return nb::make_tuple(weights.n(), weights.k()); }

}  // namespace

void bind_weights(nb::module_& module) {
  nb::class_<ops::Weights>(
      module, "PackedWeights",
      "Weights laid out for `linear`. `pack`, `quantize` and the loaders make them.")
      .def_prop_ro("shape", &shape_of, "(N, K)")
      .def_prop_ro("nbytes", &ops::Weights::bytes, "The memory that they take.")
      .def_prop_ro("dtype", &ops::Weights::format,
                   "'f32', 'f16', 'bf16', or the name of a quantised format.")
      .def("dequantize", &dequantize, "The weights, as a float32 NumPy array.")
      .def("rows", &rows, "ids"_a, "The rows that `ids` name, as a float32 NumPy array.")
      .def("with_activations", &with_activations, "activations"_a,
           "The same weights, for which activations='auto' stands for this. They share memory.")
      .def("__getitem__", &slice, "index"_a.none(),
           "w[a:b] and w[:, c:d] are packed copies, with the same values.")
      .def("__reduce__",
           [](nb::handle self) {
             return nb::module_::import_("tilewright._pickled").attr("reduce_weights")(self);
           })
      // Packed weights never change, so a copy of a model can share them.
      .def("__copy__", [](const nb::object& self) { return self; })
      .def("__deepcopy__", [](const nb::object& self, nb::handle /*memo*/) { return self; })
      .def("__repr__", [](const ops::Weights& weights) {
        return nb::str("PackedWeights(shape={}, dtype={!r})")
            .format(shape_of(weights), weights.format());
      });

  const auto any = nb::arg().none();
  module.attr("_most_experts") = tilewright::detail::most_experts;
  module.def("_pack", &pack, any);
  module.def("_quantize", &quantize, any, any, any);
  module.def("_pack_gguf", &pack_gguf, any, any, any, any);
  module.def("_pack_int8", &pack_int8, any, any, any, any);
  module.def("_pack_fp8", &pack_fp8, any, any, any);
  module.def("_pack_mx", &pack_mx, any, any);
  module.def("_pack_gptq", &pack_gptq, any, any, any, any, any, any, any);
  module.def("_pack_awq", &pack_awq, any, any, any, any);
  module.def("_pack_compressed_tensors", &pack_compressed_tensors, any, any, any, any, any, any,
             any);
  module.def("_quantize_activations", &quantize_activations, any, any, any);
  module.def("_implied_group_size", [](Index k, Index groups) {
    return unwrap(ops::detail::implied_group_size(k, groups));
  });
}

}  // namespace tilewright::python
