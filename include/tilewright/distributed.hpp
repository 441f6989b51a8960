#pragma once

// Everything for composing operators that span ranks. MPI is loaded at run time, if it is needed.

#include "tilewright/comm/join.hpp"
#include "tilewright/dist/expert_parallel.hpp"
#include "tilewright/dist/gemms.hpp"
#include "tilewright/tilewright.hpp"
