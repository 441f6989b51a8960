#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "tilewright/block/workload.hpp"

namespace tilewright::test {

/// Calls `function` with each target that this CPU runs and that has its own vectors.
template <class Function>
void for_each_target(const Function& function) {
  AllTargets::for_each_available([&]<class Target>(Target target) {
    SCOPED_TRACE(name_of(Target::isa));
    if constexpr (std::same_as<Target, arch::Plain<Target>>) function(target);
  });
}

/// Those of `available_isas` that multiply floats in a way of their own.
inline std::vector<Isa> float_isas() {
  std::vector<Isa> isas;
  AllTargets::for_each_available([&]<class Target>(Target) {
    if (block::Machine::of<Target, bf16, bf16>({}, 1).atom_isa == Target::isa)
      isas.push_back(Target::isa);
  });
  return isas;
}

inline bool has_bf16_unit(Isa isa) { return isa == Isa::neon_bf16 || isa >= Isa::avx512_bf16; }

inline std::vector<Isa> available_isas() {
  std::vector<Isa> isas;
  AllTargets::for_each_available([&](auto target) { isas.push_back(target.isa); });
  return isas;
}

}  // namespace tilewright::test
