// The native functions behind tilewright.explain, tune, load_tuning and trace.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "arrays.hpp"
#include "choices.hpp"
#include "gil.hpp"
#include "module.hpp"
#include "tilewright/ops/explain.hpp"
#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/tuning.hpp"
#include "tilewright/runtime/trace.hpp"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

/// Converts (m, n, k, dtype, dtype_b, layout_b). dtype_b may name a quantised format.
ProductKind kind_of(const nb::tuple& kind) {
  const DType a = parse_dtype(kind[3]);
  const std::string name(nb::isinstance<nb::str>(kind[4]) ? string_argument(kind[4], "dtype_b")
                                                          : "");
  const bool quantized = ops::is_quantized_format(name);
  return {{integer_argument(kind[0], "m"), integer_argument(kind[1], "n"),
           integer_argument(kind[2], "k")},
          a,
          kind[4].is_none() || quantized ? a : parse_dtype(kind[4], "dtype_b"),
          unwrap(ops::parse_layout(string_argument(kind[5], "layout_b"))),
          quantized ? name : ""};
}

nb::dict explain(const nb::tuple& kind, nb::handle schedule, nb::handle pipeline, nb::handle tile,
                 nb::handle swizzle, nb::handle workers, nb::handle stages) {
  const ProductKind product = kind_of(kind);
  const Choice choice =
      ChoiceArguments{schedule, pipeline, tile, swizzle, workers, stages}.choice();
  return dict_of(unwrap(without_gil([&] { return ops::explain(product, {.choice = choice}); })),
                 product.shape);
}

nb::tuple tune(const nb::tuple& kind, const Path& path, double seconds, nb::handle progress) {
  const ProductKind product = kind_of(kind);
  const auto report = progress_reporter(progress);
  const ops::Tuned tuned = unwrap(without_gil([&]() -> Result<ops::Tuned> {
    TILEWRIGHT_TRY(ops::check_can_save_tuning(path));
    Result<ops::Tuned> found = ops::tune(product, {.seconds = seconds, .progress = report});
    TILEWRIGHT_TRY(found.status());
    TILEWRIGHT_TRY(ops::save_tuning(path, {&*found, 1}));
    return found;
  }));
  return nb::make_tuple(dict_of(tuned.row.choice), tuned.seconds, tuned.untuned_seconds);
}

// These two keep the GIL, which the function's operators release for themselves.

nb::list explain_call(const nb::callable& function, bool runs) {
  nb::list plans;
  for (const auto& one : unwrap(ops::explain_call(
           [&] {
             function();
             return Status();
           },
           runs)))
    plans.append(dict_of(one));
  return plans;
}

nb::list tune_call(const nb::callable& function, const Path& path, nb::handle time,
                   nb::handle progress) {
  const double seconds = number_argument(time, "seconds");
  check(without_gil([&] { return ops::check_can_save_tuning(path); }));
  const auto report = [&](double done) {
    if (!progress.is_none()) progress(done);
  };
  // An operator refuses a choice with a ValueError, and the search then goes on without it.
  const auto call = [&] {
    try {
      function();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_ValueError)) throw;
      return invalid_value(text_of(error.value()));
    }
    return Status();
  };
  const std::vector<ops::Tuned> rows =
      unwrap(ops::tune_call(call, {.seconds = seconds, .progress = report}));
  check(without_gil([&] { return ops::save_tuning(path, rows); }));

  nb::list found;
  for (const auto& [row, tuned_seconds, untuned_seconds] : rows) {
    nb::dict one = dict_of(row.choice);
    one["operator"] = row.program->name;
    one["seconds"] = tuned_seconds;
    one["untuned_seconds"] = untuned_seconds;
    found.append(one);
  }
  return found;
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
  module.def("_sample_weights", [](const std::string& format, Index n, Index k) {
    return unwrap(without_gil([&] { return ops::sample_weights(format, n, k); }));
  });
  module.def("_explain_call", &explain_call);
  module.def("_tune_call", &tune_call, "function"_a, "path"_a, "seconds"_a, "progress"_a.none());
  module.def("load_tuning", &load_tuning, "path"_a.none(),
             "Uses a file that `tune` wrote, or none for None, in place of TILEWRIGHT_TUNING's.\n\n"
             "Returns how many of its rows are for this CPU.");
  module.def("_start_trace", [](const Path& path) { check(start_trace(path)); });
  module.def("_stop_trace", [] { check(stop_trace()); });
}

}  // namespace tilewright::python
