#pragma once

#include "tilewright/core/status.hpp"

namespace tilewright::ggml {

/// Checks that the ggml in this process has the structures and operator numbers that the plug-in
/// was compiled for. ggml changes them without changing its version.
Status check_compatibility();

}  // namespace tilewright::ggml
