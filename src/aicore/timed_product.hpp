#pragma once

#include "tilewright/aicore/device/request.hpp"
#include "tilewright/ops/aicore.hpp"

namespace tilewright::ops::aicore::detail {

using tilewright::aicore::detail::Request;

/// The CPU's, but GM has room for longer runs of blocks than a cache has.
using Schedules =
    schedule::OneOf<schedule::DataParallel<>, schedule::TailSplitK<>, schedule::StreamK<>,
                    schedule::SplitK<>, schedule::SingleCoreSplitK<32>>;

/// For a product whose arrays have no memory.
Result<Request> request_for(const Problem& problem, const Settings& settings);

/// How it would run, with an empty report.
Result<Run> resolve(const Problem& problem, const Settings& settings);

Status check_types(DType operands, DType out, const Settings& settings);

}  // namespace tilewright::ops::aicore::detail
