#pragma once

// Everything for composing products on the model of the Ascend AI Core, and for writing kernels of
// your own for it. It is a model: it makes no code for a device.

#include "tilewright/aicore/device/backend.hpp"
#include "tilewright/tilewright.hpp"
