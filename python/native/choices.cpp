#include "choices.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

namespace tilewright::python {
namespace {

bool is_sequence_of(nb::handle object, Py_ssize_t size) {
  const bool fits = !nb::isinstance<nb::str>(object) && PySequence_Size(object.ptr()) == size;
  PyErr_Clear();
  return fits;
}

std::optional<RuntimeSwizzle> swizzle_argument(nb::handle swizzle) {
  if (swizzle.is_none()) return std::nullopt;
  if (!PySequence_Check(swizzle.ptr())) return RuntimeSwizzle{integer_argument(swizzle, "swizzle")};
  const std::string direction = is_sequence_of(swizzle, 2) ? text_of(nb::object(swizzle[1])) : "";
  const bool of_rows = direction == "0" || direction == "rows";
  if (!of_rows && direction != "1" && direction != "columns") {
    raise(invalid_value("swizzle is ", text_of(swizzle), "; it must be (height, direction), where ",
                        "the direction is 0 for bands of rows or 1 for bands of columns"));
  }
  return RuntimeSwizzle{integer_argument(nb::object(swizzle[0]), "the swizzle's height"),
                        of_rows ? Bands::rows : Bands::columns};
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

}  // namespace

std::optional<GemmShape> tile_argument(nb::handle tile, std::string_view name) {
  if (tile.is_none()) return std::nullopt;
  if (!is_sequence_of(tile, 3)) {
    raise(invalid_value(name, " is ", text_of(tile), "; it must be three sizes, (m, n, k)"));
  }
  const auto size = [&](int axis) {
    return integer_argument(nb::object(tile[axis]), "a size of " + std::string(name));
  };
  return GemmShape{size(0), size(1), size(2)};
}

Choice ChoiceArguments::choice() const {
  return {string_argument(pipeline, "pipeline"), string_argument(schedule, "schedule"),
          tile_argument(tile, "tile"),           swizzle_argument(swizzle),
          optional_integer(workers, "workers"),  optional_integer(stages, "stages")};
}

std::pair<Index, Index> pair_argument(nb::handle pair, std::string_view name,
                                      std::string_view form) {
  if (!is_sequence_of(pair, 2))
    raise(invalid_value(name, " is ", text_of(pair), "; it must be two integers, ", form));
  const std::string part = "a size of " + std::string(name);
  return {integer_argument(nb::object(pair[0]), part), integer_argument(nb::object(pair[1]), part)};
}

FusedChoice fused_choice(nb::handle schedule, nb::handle tile, nb::handle workers) {
  FusedChoice choice{string_argument(schedule, "schedule"), std::nullopt,
                     optional_integer(workers, "workers")};
  if (tile.is_none()) return choice;
  const auto [rows, depth] = pair_argument(tile, "tile", "(rows, depth)");
  choice.tile = {rows, depth};
  return choice;
}

nb::dict dict_of(const Choice& choice) {
  const GemmShape block = choice.block.value();
  const RuntimeSwizzle swizzle = choice.swizzle.value();
  nb::dict result;
  result["pipeline"] = choice.pipeline;
  result["schedule"] = choice.schedule;
  result["tile"] = nb::make_tuple(block.m, block.n, block.k);
  result["swizzle"] = nb::make_tuple(swizzle.height, static_cast<int>(swizzle.direction));
  result["workers"] = choice.workers;
  result["stages"] = choice.stages;
  return result;
}

nb::dict dict_of(const ops::Explanation& explanation, GemmShape shape) {
  const GemmPlan& plan = explanation.plan;
  nb::list alternatives;
  for (const auto& [other, cycles] : explanation.alternatives) {
    alternatives.append(nb::make_tuple(dict_of(other), cycles));
  }

  nb::dict result = dict_of(plan.choice());
  result["shape"] = nb::make_tuple(shape.m, shape.n, shape.k);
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

}  // namespace tilewright::python
