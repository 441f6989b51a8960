#pragma once

#include "cpu.hpp"
#include "ggml-impl.h"
#include "tilewright/core/status.hpp"

namespace tilewright::ggml {

/// Calls a function that returns a Status or throws, for a caller in ggml. Errors go to ggml's log.
template <class Function>
ggml_status guarded(const Function& function) noexcept {
  const auto report = [](std::string_view message, ggml_status status) {
    GGML_LOG_ERROR("Tilewright: %.*s\n", static_cast<int>(message.size()), message.data());
    return status;
  };
  try {
    const Status status = function();
    if (status.ok()) return GGML_STATUS_SUCCESS;
    return report(status.message(), status.code() == StatusCode::out_of_memory
                                        ? GGML_STATUS_ALLOC_FAILED
                                        : GGML_STATUS_FAILED);
  } catch (const CpuFailure& failure) {
    return failure.status;
  } catch (const std::bad_alloc&) {
    return report("out of memory", GGML_STATUS_ALLOC_FAILED);
  } catch (const std::exception& error) {
    return report(error.what(), GGML_STATUS_FAILED);
  }
}

}  // namespace tilewright::ggml
