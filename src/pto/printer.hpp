#pragma once

#include "variables.hpp"

namespace tilewright::aicore::pto {

/// Returns one side of a kernel, as a section of its function. Word `side` of `%tiling` must say
/// where the cores' records begin.
std::string print_side(Side side, const Outline& outline, const Variables& variables,
                       const Vocabulary& vocabulary);

}  // namespace tilewright::aicore::pto
