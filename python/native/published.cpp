// Weights in their published layouts, as dicts of plain values. tilewright._pickled stores them.

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "call.hpp"
#include "module.hpp"
#include "tilewright/ops/formats.hpp"

namespace tilewright::python {
namespace {

nb::dict unpack_weights(const ops::Weights& weights) {
  const ops::PublishedWeights own = unwrap(without_gil([&] { return ops::unpack(weights); }));
  const auto bytes = [](const std::vector<u8>& values) {
    return nb::bytes(values.data(), values.size());
  };
  nb::dict fields;
  fields["format"] = own.format;
  fields["n"] = own.n;
  fields["k"] = own.k;
  fields["data"] = bytes(own.data);
  fields["first_column"] = own.first_column;
  fields["g_idx"] = own.g_idx;
  fields["scale_type"] = long_name(own.scale_type);
  fields["scales"] = bytes(own.scales);
  fields["zero_points"] = bytes(own.zero_points);
  fields["activations"] = name_of(own.activations);
  return fields;
}

ops::Weights pack_published(const std::string& format, Index n, Index k, const nb::bytes& data,
                            Index first_column, const std::vector<Index>& g_idx,
                            nb::handle scale_type, const nb::bytes& scales,
                            const nb::bytes& zero_points, std::string_view activations) {
  const auto copy = [](const nb::bytes& bytes) {
    const auto* const first = static_cast<const u8*>(bytes.data());
    return std::vector<u8>(first, first + bytes.size());
  };
  const ops::PublishedWeights own{format,
                                  n,
                                  k,
                                  copy(data),
                                  first_column,
                                  g_idx,
                                  parse_dtype(scale_type, "scale_type", Kinds::floats),
                                  copy(scales),
                                  copy(zero_points),
                                  unwrap(ops::parse_activation_format(activations))};
  return unwrap(without_gil([&] { return ops::pack_published(own); }));
}

}  // namespace

void bind_published(nb::module_& module) {
  using namespace nb::literals;
  module.def("_unpack", &unpack_weights);
  module.def("_pack_published", &pack_published, "format"_a, "n"_a, "k"_a, "data"_a,
             "first_column"_a, "g_idx"_a, "scale_type"_a, "scales"_a, "zero_points"_a,
             "activations"_a);
}

}  // namespace tilewright::python
