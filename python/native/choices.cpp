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

/// Converts a plan to a dict. Rows of blocks are numbered consecutively across the batch.
nb::dict plan_dict(const ops::WorkDivision& division, const Choice& choice, GemmShape shape,
                   const schedule::Grid& grid) {
  nb::list alternatives;
  for (const auto& [other, cycles] : division.alternatives)
    alternatives.append(nb::make_tuple(dict_of(other), cycles));
  nb::list work;
  nb::list timeline;
  for (const auto& steps : division.work) {
    nb::list items;
    nb::list spans;
    for (const auto& [item, begin, end] : steps) {
      items.append(nb::make_tuple(item.batch * grid.rows + item.row, item.column,
                                  item.k_steps.begin, item.k_steps.end()));
      spans.append(nb::make_tuple(begin, end));
    }
    work.append(items);
    timeline.append(spans);
  }

  nb::dict result = dict_of(choice);
  result["shape"] = nb::make_tuple(shape.m, shape.n, shape.k);
  result["grid"] = nb::make_tuple(grid.batches * grid.rows, grid.columns, grid.k_steps);
  result["reason"] = division.reason;
  result["balance"] = division.balance;
  result["arithmetic_intensity"] = division.arithmetic_intensity;
  result["cycles"] = division.cycles;
  result["alternatives"] = alternatives;
  result["work"] = work;
  result["timeline"] = timeline;
  return result;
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
  const RuntimeSwizzle swizzle = choice.swizzle.value_or(RuntimeSwizzle{});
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
  nb::dict result = plan_dict(explanation, plan.choice(), shape, plan.grid());
  result["workspace_bytes"] = plan.partial_sum_bytes();
  result["scratch_bytes"] = plan.workspace_bytes() - plan.partial_sum_bytes();
  return result;
}

nb::dict dict_of(const ops::CallExplanation& explanation) {
  nb::dict result =
      plan_dict(explanation, explanation.choice, explanation.kind.shape, explanation.grid);
  result["operator"] = explanation.kind.name;
  result["workspace_bytes"] = explanation.partial_result_bytes;
  result["scratch_bytes"] = explanation.workspace_bytes - explanation.partial_result_bytes;
  return result;
}

}  // namespace tilewright::python
