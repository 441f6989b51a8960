#pragma once

#include "variables.hpp"

namespace tilewright::aicore::pto {

/// Returns one side of a kernel, as a section of its function. Word `side` of `%tiling` must say
/// where the cores' records begin. It defines none of the `parameters`' names again.
std::string print_side(Side side, const Outline& outline, const Variables& variables,
                       const Vocabulary& vocabulary, std::span<const std::string> parameters);

}  // namespace tilewright::aicore::pto
