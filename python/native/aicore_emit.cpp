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

using ops::aicore::DeviceProduct;

DeviceProduct chip_emit(const nb::tuple& sizes, const nb::dict& options) {
  Call call;
  const ops::aicore::Problem problem = chip_problem(sizes);
  const ops::aicore::Settings settings = chip_settings(options, problem.dtype, call);
  return unwrap(without_gil([&] { return ops::aicore::emit(problem, settings); }));
}

nb::tuple device_tiling(const DeviceProduct& product, const nb::tuple& sizes) {
  const GemmShape shape{integer_argument(sizes[0], "m"), integer_argument(sizes[1], "n"),
                        integer_argument(sizes[2], "k")};
  const Index batches = integer_argument(sizes[3], "batches");
  const aicore::DeviceLaunch launch =
      unwrap(without_gil([&] { return product.tiling(shape, batches); }));
  nb::list arrays;
  for (const auto& [name, dtype, format, bytes, is_written, offset] : launch.arrays)
    arrays.append(nb::make_tuple(name, name_of(dtype), name_of(format), bytes, is_written, offset));
  return nb::make_tuple(launch.cores,
                        nb::bytes(launch.tiling.data(), launch.tiling.size() * sizeof(Index)),
                        launch.workspace_bytes, arrays);
}

}  // namespace

void bind_aicore_emit(nb::module_& module) {
  nb::class_<DeviceProduct>(module, "_DeviceProduct")
      .def("choices", [](const DeviceProduct& own) { return chip_result(own.choices()); })
      .def("files", &DeviceProduct::files)
      .def("tiling", &device_tiling)
      .def("write", [](const DeviceProduct& own, const std::filesystem::path& folder) {
        check(own.write(folder));
      });
  module.def("_chip_emit", &chip_emit);
}

}  // namespace tilewright::python
