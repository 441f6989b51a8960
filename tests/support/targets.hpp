#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "tilewright/arch/targets.hpp"

namespace tilewright::test {

/// Calls `function` with each target that this CPU runs.
template <class Function>
void for_each_target(const Function& function) {
  AllTargets::for_each_available([&](auto target) {
    SCOPED_TRACE(name_of(target.isa));
    function(target);
  });
}

inline std::vector<Isa> available_isas() {
  std::vector<Isa> isas;
  AllTargets::for_each_available([&](auto target) { isas.push_back(target.isa); });
  return isas;
}

}  // namespace tilewright::test
