// Code for a device, for tilewright.aicore.emit.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "aicore.hpp"
#include "call.hpp"
#include "gil.hpp"
#include "tilewright/ops/aicore_emit.hpp"

namespace tilewright::python {
namespace {

using ops::aicore::DeviceAttention;
using ops::aicore::DeviceOperator;
using ops::aicore::DeviceProduct;

DeviceProduct chip_emit(const nb::tuple& sizes, const nb::dict& options) {
  Call call;
  const ops::aicore::Problem problem = chip_problem(sizes);
  const ops::aicore::Settings settings = chip_settings(options, problem.dtype, call);
  return unwrap(without_gil([&] { return ops::aicore::emit(problem, settings); }));
}

DeviceAttention chip_emit_attention(const nb::dict& sizes, const nb::tuple& types,
                                    const nb::dict& options) {
  Call call;
  const ops::aicore::AttentionProblem problem = attention_problem(sizes, types);
  const ops::aicore::Settings settings = chip_settings(options, DType::f16, call);
  return unwrap(without_gil([&] { return ops::aicore::emit(problem, settings); }));
}

nb::tuple device_launch(const auto& tiling) {
  const auto bytes_of_all = [](const auto& all) {
    return nb::bytes(all.data(), std::span(all).size_bytes());
  };
  const aicore::DeviceLaunch launch = unwrap(without_gil(tiling));
  nb::list arrays;
  for (const auto& [name, dtype, format, bytes, is_written, offset, contents] : launch.arrays)
    arrays.append(nb::make_tuple(name, name_of(dtype), name_of(format), bytes, is_written, offset,
                                 bytes_of_all(contents)));
  return nb::make_tuple(launch.cores, bytes_of_all(launch.tiling), launch.workspace_bytes, arrays,
                        launch.microseconds);
}

nb::tuple product_tiling(const DeviceProduct& product, const nb::tuple& sizes) {
  const GemmShape shape{integer_argument(sizes[0], "m"), integer_argument(sizes[1], "n"),
                        integer_argument(sizes[2], "k")};
  const Index batches = integer_argument(sizes[3], "batches");
  return device_launch([&] { return product.tiling(shape, batches); });
}

nb::tuple attention_tiling(const DeviceAttention& attention, const nb::tuple& sizes) {
  const Index queries = integer_argument(sizes[0], "q_len");
  const Index keys = integer_argument(sizes[1], "kv_len");
  const Index batch = integer_argument(sizes[2], "batch");
  return device_launch([&] { return attention.tiling(queries, keys, batch); });
}

}  // namespace

void bind_aicore_emit(nb::module_& module) {
  nb::class_<DeviceOperator>(module, "_DeviceOperator")
      .def("choices", [](const DeviceOperator& own) { return chip_result(own.choices()); })
      .def("files", &DeviceOperator::files)
      .def("text", [](const DeviceOperator& own) { return own.kernel().text(); })
      .def("write", [](const DeviceOperator& own, const std::filesystem::path& folder) {
        check(own.write(folder));
      });
  nb::class_<DeviceProduct, DeviceOperator>(module, "_DeviceProduct")
      .def("tiling", &product_tiling);
  nb::class_<DeviceAttention, DeviceOperator>(module, "_DeviceAttention")
      .def("tiling", &attention_tiling);
  module.def("_chip_emit", &chip_emit);
  module.def("_chip_emit_attention", &chip_emit_attention);
}

}  // namespace tilewright::python
