// The options and runs of tilewright.aicore, and its products.

#include "aicore.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <sstream>

#include "call.hpp"
#include "choices.hpp"
#include "gil.hpp"
#include "module.hpp"

namespace tilewright::python {
namespace {

using aicore::Calibration;
using aicore::Report;
using ops::aicore::Settings;

/// A field of Calibration, and its name in Python.
struct Constant {
  const char* name;
  double Calibration::*value;
};

constexpr std::array<Constant, 11> constants{
    {{"launch_microseconds", &Calibration::launch_microseconds},
     {"issue_cycles", &Calibration::issue_cycles},
     {"start_cycles", &Calibration::start_cycles},
     {"latency_cycles", &Calibration::latency_cycles},
     {"gm_core_rate", &Calibration::gm_core_rate},
     {"l2_core_rate", &Calibration::l2_core_rate},
     {"gm_efficiency", &Calibration::gm_efficiency},
     {"run_bytes", &Calibration::run_bytes},
     {"unaligned_speed", &Calibration::unaligned_speed},
     {"contention", &Calibration::contention},
     {"cold_start_microseconds", &Calibration::cold_start_microseconds}}};
static_assert(sizeof(Calibration) == constants.size() * sizeof(double));

nb::dict calibration(std::string_view chip) {
  const Calibration own = unwrap(aicore::find_chip(chip)).calibration;
  nb::dict result;
  for (const auto& [name, value] : constants) result[name] = own.*value;
  return result;
}

void change_constants(nb::handle changes, Calibration& calibration) {
  if (!nb::isinstance<nb::dict>(changes))
    raise(invalid_type("calibration is of type ", class_name(changes), "; it must be a dict"));
  for (const auto [key, given] : nb::borrow<nb::dict>(changes)) {
    const std::string name = text_of(key);
    const auto* const constant = std::ranges::find(constants, name, &Constant::name);
    if (constant == constants.end())
      raise(invalid_value("calibration has '", name,
                          "'; its keys must be those of tilewright.aicore.CALIBRATION"));
    calibration.*constant->value = number_argument(given, name);
  }
}

DType operand_type(nb::handle dtype) {
  try {
    return parse_dtype(dtype, "dtype", Kinds::floats_or_bytes);
  } catch (const nb::python_error&) {  // Its message would also offer u8, which no chip takes.
    raise(
        invalid_type("dtype is ", text_of(dtype), "; on a chip it must be f16, bf16, f32 or int8"));
  }
}

nb::tuple simulate(const nb::tuple& sizes, const nb::dict& options) {
  Call call;
  const ops::aicore::Problem problem = chip_problem(sizes);
  const Settings settings = chip_settings(options, problem.dtype, call);
  return chip_result(unwrap(without_gil([&] { return ops::aicore::simulate(problem, settings); })));
}

void check_dtype(nb::handle array, const char* name, nb::handle dtype) {
  if (dtype.is_none()) return;
  Call call;
  const DType own = call.array(array, name, Access::read, Kinds::floats_or_bytes).dtype();
  if (parse_dtype(dtype, "dtype", Kinds::floats_or_bytes) != own)
    raise(invalid_type(name, " is ", name_of(own), "; it must be ", text_of(dtype),
                       " as dtype says"));
}

nb::tuple chip_matmul(nb::handle a, nb::handle b, nb::handle dtype, nb::handle out,
                      nb::handle out_dtype, const nb::dict& options) {
  Call call;
  const AnyArray left = call.array(a, "a", Access::read, Kinds::floats_or_bytes);
  const AnyArray right = call.array(b, "b", Access::read, Kinds::floats_or_bytes);
  check_dtype(a, "a", dtype);
  const Settings settings = chip_settings(options, left.dtype(), call);
  Output output(a, ops::aicore::result_type(left.dtype(), settings),
                unwrap(ops::matmul_shape(left.layout(), right.layout())), out, out_dtype,
                is_byte(left.dtype()) ? Kinds::numbers : Kinds::floats);
  const nb::tuple run = chip_result(unwrap(
      without_gil([&] { return ops::aicore::matmul(left, right, output.view(), settings); })));
  return nb::make_tuple(std::move(output).result(), run);
}

nb::dict chip_explain(const nb::tuple& sizes, const nb::dict& options) {
  Call call;
  const ops::aicore::Problem problem = chip_problem(sizes);
  const Settings settings = chip_settings(options, problem.dtype, call);
  return dict_of(unwrap(without_gil([&] { return ops::aicore::explain(problem, settings); })),
                 problem.shape);
}

nb::tuple chip_tune(const nb::tuple& sizes, const nb::dict& options, nb::handle seconds,
                    nb::handle progress) {
  Call call;
  const ops::aicore::Problem problem = chip_problem(sizes);
  const Settings settings = chip_settings(options, problem.dtype, call);
  const double limit = number_argument(seconds, "seconds");
  auto tuned = unwrap(without_gil(
      [&] { return ops::aicore::tune(problem, settings, limit, progress_reporter(progress)); }));
  return nb::make_tuple(chip_result(std::move(tuned.best)), tuned.untuned_microseconds,
                        tuned.finished);
}

void bind_report(nb::module_& module) {
  nb::class_<Report>(module, "_ChipReport")
      .def_ro("microseconds", &Report::microseconds)
      .def_ro("launch_microseconds", &Report::launch_microseconds)
      .def_ro("start_microseconds", &Report::start_microseconds)
      .def_ro("traced_microseconds", &Report::traced_microseconds)
      .def_ro("cards", &Report::cards)
      .def_ro("bytes_on_links", &Report::bytes_on_links)
      .def_ro("bytes_read", &Report::bytes_read)
      .def_ro("bytes_from_gm", &Report::bytes_from_gm)
      .def("bound", &Report::bound)
      .def("pipe_busy",
           [](const Report& report) {
             nb::dict shares;
             for (const aicore::Pipe pipe : aicore::all_pipes)
               shares[nb::cast(name_of(pipe))] = report.busy(pipe);
             return shares;
           })
      .def("spans",
           [](const Report& report) {
             nb::list spans;
             for (const auto& [name, port, begin, end] : report.spans)
               spans.append(nb::make_tuple(port.cube(), port.member(), name_of(port.pipe), name,
                                           begin, end));
             return spans;
           })
      .def("trace", [](const Report& report) {
        std::ostringstream out;
        report.write_trace(out);
        return nb::bytes(out.view().data(), out.view().size());
      });
}

}  // namespace

Settings chip_settings(const nb::dict& options, DType operands, Call& call) {
  if (is_byte(operands)) call.admit_integer_terms();
  const auto given = [&](const char* name) -> nb::handle {
    return PyDict_GetItemString(options.ptr(), name);
  };
  const auto integer = [&](const char* name) { return optional_integer(given(name), name); };
  const auto flag = [&](const char* name) {
    return given(name).is_none() ? std::nullopt : std::optional(flag_argument(given(name), name));
  };
  const auto layout = [&](const char* name) -> std::optional<aicore::Format> {
    if (given(name).is_none()) return std::nullopt;
    return unwrap(ops::aicore::parse_layout(string_argument(given(name), name), name));
  };

  const nb::handle none = Py_None;
  Settings settings{string_argument(given("chip"), "chip"),
                    ChoiceArguments{given("schedule"), given("pipeline"), none, given("swizzle"),
                                    none, given("stages")}
                        .choice(),
                    {.sample = flag("sample").value_or(true),
                     .l0_tile = tile_argument(given("l0_tile"), "l0_tile"),
                     .layout_a = layout("layout_a"),
                     .layout_b = layout("layout_b"),
                     .hf32 = flag("hf32").value_or(false),
                     .split_tail = flag("split_tail").value_or(false),
                     .through_ub = flag("through_ub").value_or(false),
                     .fp8_activations = options.contains("fp8_activations"),
                     .unit_flag = flag("unit_flag"),
                     .shuffle_k = flag("shuffle_k"),
                     .padding = flag("padding"),
                     .l0a_stages = integer("l0a_stages"),
                     .l0b_stages = integer("l0b_stages"),
                     .l0c_stages = integer("l0c_stages"),
                     .preload_stages = integer("preload_stages")},
                    call.program(given("epilogue"), 1)};
  settings.choice.block = tile_argument(given("l1_tile"), "l1_tile");
  settings.choice.workers = integer("cores");
  aicore::Chip& chip = settings.on_chip.chip.emplace(unwrap(aicore::find_chip(settings.chip)));
  if (!given("calibration").is_none()) change_constants(given("calibration"), chip.calibration);
  if (const auto rate = given("link_gigabytes_a_second"); !rate.is_none()) {
    const double own = chip.links.gigabytes_a_second =
        number_argument(rate, "link_gigabytes_a_second");
    if (std::isnan(own) || own < 1e-6 || own > 1e6)
      raise(invalid_value("link_gigabytes_a_second is ", text_of(rate),
                          "; it must be from 1e-6 to 1e6"));
  }

  const nb::handle payload = given("payload");
  if (!payload.is_none() && string_argument(payload, "payload") != "exact")
    raise(
        invalid_value("payload is '", text_of(payload), "'; on chips it must be 'exact' or None"));
  const nb::str open("auto");
  settings.communication = {
      integer("interval"), integer("comm_cores"),
      ChoiceArguments{open, open, none, given("comm_swizzle"), none, none}.choice().swizzle,
      !payload.is_none()};
  settings.measures_hidden = !options.contains("skips_hidden");
  return settings;
}

ops::aicore::Types chip_types(nb::handle given) {
  const nb::object weights = given[2];
  const nb::object out = given[1];
  return {
      weights.is_none() ? operand_type(given[0]) : parse_dtype(given[0], "dtype", Kinds::any),
      out.is_none() ? std::nullopt : std::optional(parse_dtype(out, "out_dtype", Kinds::numbers)),
      weights.is_none() ? std::string_view() : string_argument(weights, "weights"),
      unwrap(ops::parse_activation_format(string_argument(given[3], "activations")))};
}

ops::aicore::Problem chip_problem(const nb::tuple& problem) {
  const ops::aicore::Types types = chip_types(problem[4]);
  return {{integer_argument(problem[0], "m"), integer_argument(problem[1], "n"),
           integer_argument(problem[2], "k")},
          types.dtype,
          types.out_dtype,
          integer_argument(problem[3], "batches"),
          types.weights,
          types.activations};
}

nb::tuple chip_result(ops::aicore::Run run) {
  const aicore::Buffering& buffering = run.tiling.buffering;
  const bool has_tile = run.choice.block.has_value();
  run.choice.block = run.choice.block.value_or(GemmShape{});
  nb::dict options = dict_of(run.choice);
  if (!has_tile) options["tile"] = nb::none();
  options["cores"] = options.attr("pop")("workers");
  options["l1_tile"] = options.attr("pop")("tile");
  options["shuffle_k"] = buffering.shuffle_k;
  if (const auto& own = run.communication) {
    options["interval"] = *own->interval;
    options["comm_cores"] = *own->cores;
    options["comm_swizzle"] =
        nb::make_tuple(own->swizzle->height, static_cast<int>(own->swizzle->direction));
  }
  const nb::object hidden = run.hidden ? nb::cast(*run.hidden) : nb::none();
  if (run.tiling.l1.m == 0) return nb::make_tuple(options, std::move(run.report), hidden);

  options["l0_tile"] = nb::make_tuple(run.tiling.l0.m, run.tiling.l0.n, run.tiling.l0.k);
  options["unit_flag"] = buffering.unit_flag;
  options["padding"] = buffering.padding;
  options["l0a_stages"] = buffering.l0a_stages;
  options["l0b_stages"] = buffering.l0b_stages;
  options["l0c_stages"] = buffering.l0c_stages;
  options["preload_stages"] = buffering.preload_stages;
  return nb::make_tuple(options, std::move(run.report), hidden);
}

void bind_aicore(nb::module_& module) {
  using namespace nb::literals;
  bind_report(module);
  bind_aicore_operators(module);
  bind_aicore_emit(module);
  module.def("_chip_names", [] {
    nb::list names;
    for (const aicore::Chip& chip : aicore::chips) names.append(chip.name);
    return names;
  });
  module.def("_chip_calibration", &calibration);
  module.def("_chip_simulate", &simulate);
  module.def("_chip_matmul", &chip_matmul, "a"_a.none(), "b"_a.none(), "dtype"_a.none(),
             "out"_a.none(), "out_dtype"_a.none(), "options"_a);
  module.def("_chip_check_dtype", &check_dtype, "array"_a.none(), "name"_a, "dtype"_a.none());
  module.def("_chip_explain", &chip_explain);
  module.def("_chip_tune", &chip_tune, "problem"_a, "options"_a, "seconds"_a.none(),
             "progress"_a.none());
}

}  // namespace tilewright::python
