#pragma once

#include "kernels.hpp"
#include "resolve.hpp"
#include "tilewright/aicore/device/request.hpp"

namespace tilewright::ops::aicore::detail {

using tilewright::aicore::detail::Request;

/// The CPU's schedules, but with longer runs of blocks, as GM has more room than a cache.
using Schedules =
    schedule::OneOf<schedule::DataParallel<>, schedule::TailSplitK<>, schedule::StreamK<>,
                    schedule::SplitK<>, schedule::SingleCoreSplitK<32>>;

/// Builds the request for a product that is only timed, so its arrays have no memory.
Result<Request> request_for(const Problem& problem, const Settings& settings);

Result<Request> request_for(model::detail::FusedProduct product, const Settings& settings);

/// Plans the request's one product, and runs it.
Result<Run> run_request(const Result<Request>& request);

Status check_types(DType operands, DType out, const Settings& settings);

}  // namespace tilewright::ops::aicore::detail
