#pragma once

// Everything for composing operators. It needs no library but the standard one and threads. The
// ready operators are in tilewright/ops/.

#include "tilewright/device/attention.hpp"
#include "tilewright/device/ffn.hpp"
#include "tilewright/device/gemm.hpp"
#include "tilewright/device/grouped_gemm.hpp"
#include "tilewright/device/launch.hpp"
#include "tilewright/device/moe.hpp"
#include "tilewright/epilogue/functions.hpp"
#include "tilewright/runtime/executor.hpp"
