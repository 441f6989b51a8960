#pragma once

// Everything for composing operators. It needs no library but the standard one and threads. The
// ready operators are in tilewright/ops/.

#include "tilewright/device/attention.hpp"
#include "tilewright/device/gemm.hpp"
#include "tilewright/device/graph.hpp"
#include "tilewright/device/launch.hpp"
#include "tilewright/epilogue/functions.hpp"
#include "tilewright/ffn/device.hpp"
#include "tilewright/gemm/grouped.hpp"
#include "tilewright/moe/device.hpp"
#include "tilewright/runtime/executor.hpp"
