// What tilewright.explain, tune, load_tuning and trace stand on.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "arrays.hpp"
#include "choices.hpp"
#include "module.hpp"
#include "tilewright/ops/explain.hpp"
#include "tilewright/ops/tuning.hpp"
#include "tilewright/runtime/trace.hpp"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

/// From (m, n, k, dtype, dtype_b, layout_b).
ProductKind kind_of(const nb::tuple& kind) {
  const DType a = parse_dtype(kind[3]);
  return {{integer_argument(kind[0], "m"), integer_argument(kind[1], "n"),
           integer_argument(kind[2], "k")},
          a,
          kind[4].is_none() ? a : parse_dtype(kind[4], "dtype_b"),
          unwrap(ops::parse_layout(string_argument(kind[5], "layout_b")))};
}

void add_work(nb::dict& result, const ops::Explanation& explanation) {
  nb::list work;
  nb::list timeline;
  for (const auto& steps : explanation.work) {
    nb::list items;
    nb::list spans;
    for (const auto& [item, begin, end] : steps) {
      items.append(nb::make_tuple(item.row, item.column, item.k_steps.begin, item.k_steps.end()));
      spans.append(nb::make_tuple(begin, end));
    }
    work.append(items);
    timeline.append(spans);
  }
  result["work"] = work;
  result["timeline"] = timeline;
}

nb::dict explain(const nb::tuple& kind, nb::handle schedule, nb::handle pipeline, nb::handle tile,
                 nb::handle swizzle, nb::handle workers, nb::handle stages) {
  const ProductKind product = kind_of(kind);
  const Choice choice =
      ChoiceArguments{schedule, pipeline, tile, swizzle, workers, stages}.choice();
  const auto explanation =
      unwrap(without_gil([&] { return ops::explain(product, {.choice = choice}); }));
  const GemmPlan& plan = explanation.plan;
  nb::list alternatives;
  for (const auto& [other, cycles] : explanation.alternatives) {
    alternatives.append(nb::make_tuple(dict_of(other), cycles));
  }

  nb::dict result = dict_of(plan.choice());
  result["shape"] = nb::make_tuple(product.shape.m, product.shape.n, product.shape.k);
  result["grid"] = nb::make_tuple(plan.grid().rows, plan.grid().columns, plan.grid().k_steps);
  result["reason"] = explanation.reason;
  result["balance"] = explanation.balance;
  result["workspace_bytes"] = plan.partial_sum_bytes();
  result["scratch_bytes"] = plan.workspace_bytes() - plan.partial_sum_bytes();
  result["arithmetic_intensity"] = explanation.arithmetic_intensity;
  result["cycles"] = explanation.cycles;
  result["alternatives"] = alternatives;
  add_work(result, explanation);
  return result;
}

nb::tuple tune(const nb::tuple& kind, const Path& path, double seconds, nb::handle progress) {
  const ProductKind product = kind_of(kind);
  const auto report = [&](double done) {
    const nb::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!progress.is_none()) progress(done);
  };
  const ops::Tuned tuned = unwrap(without_gil([&]() -> Result<ops::Tuned> {
    TILEWRIGHT_TRY(ops::check_can_save_tuning(path));
    Result<ops::Tuned> found = ops::tune(product, {.seconds = seconds, .progress = report});
    TILEWRIGHT_TRY(found.status());
    TILEWRIGHT_TRY(ops::save_tuning(path, {&*found, 1}));
    return found;
  }));
  return nb::make_tuple(dict_of(tuned.row.choice), tuned.seconds, tuned.untuned_seconds);
}

Index load_tuning(const std::optional<Path>& path) {
  Tuning tuning = path ? unwrap(ops::load_tuning(*path)) : Tuning({});
  const Index rows = tuning.size();
  ops::use_tuning(std::move(tuning));
  return rows;
}

}  // namespace

void bind_planning(nb::module_& module) {
  def_with_choice(module, "_explain", &explain, "", "kind"_a);
  module.def("_tune", &tune, "kind"_a, "path"_a, "seconds"_a, "progress"_a.none());
  module.def("load_tuning", &load_tuning, "path"_a.none(),
             "Uses a file that `tune` wrote, or none for None, in place of TILEWRIGHT_TUNING's.\n\n"
             "Returns how many of its rows are for this CPU.");
  module.def("_start_trace", [](const Path& path) { check(start_trace(path)); });
  module.def("_stop_trace", [] { check(stop_trace()); });
}

}  // namespace tilewright::python
