#pragma once

// Everything for composing operators on the model of the Ascend AI Core, and for writing kernels of
// your own for it.

#include "tilewright/aicore/device/backend.hpp"
#include "tilewright/aicore/launch/launcher.hpp"
#include "tilewright/tilewright.hpp"
