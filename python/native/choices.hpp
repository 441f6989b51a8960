#pragma once

#include "errors.hpp"
#include "tilewright/device/choice.hpp"
#include "tilewright/device/fused_choice.hpp"
#include "tilewright/ops/explain.hpp"

namespace tilewright::python {

/// The keyword arguments with which a caller overrules the planner.
struct ChoiceArguments {
  nb::handle schedule;
  nb::handle pipeline;
  nb::handle tile;
  nb::handle swizzle;
  nb::handle workers;
  nb::handle stages;

  /// Converts the arguments. The result borrows their strings.
  Choice choice() const;
};

/// Defines a function whose last parameters are ChoiceArguments' members.
template <class Function, class... Extras>
void def_with_choice(nb::module_& module, const char* name, Function function, const char* doc,
                     const Extras&... extras) {
  using namespace nb::literals;
  module.def(name, function, extras..., "schedule"_a.none() = "auto", "pipeline"_a.none() = "auto",
             "tile"_a = nb::none(), "swizzle"_a = nb::none(), "workers"_a = nb::none(),
             "stages"_a = nb::none(), doc);
}

/// Converts three sizes, (m, n, k). It returns nothing for None.
std::optional<GemmShape> tile_argument(nb::handle tile, std::string_view name);

/// Converts a pair of integers. An error quotes `form` as what was expected.
std::pair<Index, Index> pair_argument(nb::handle pair, std::string_view name,
                                      std::string_view form);

/// Converts a fused operator's choice. The result borrows the string of `schedule`.
FusedChoice fused_choice(nb::handle schedule, nb::handle tile, nb::handle workers);

/// Returns a dict whose keys are the names of the keyword arguments.
nb::dict dict_of(const Choice& choice);

/// These return a dict whose keys are the fields of a tilewright.Plan.
nb::dict dict_of(const ops::Explanation& explanation, GemmShape shape);
nb::dict dict_of(const ops::CallExplanation& explanation);

}  // namespace tilewright::python
