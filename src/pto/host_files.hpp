#pragma once

#include "code.hpp"
#include "tilewright/ops/aicore_emit.hpp"

namespace tilewright::ops::aicore::detail {

/// What the host's files say of one operator. All but the last are C++.
struct HostFields {
  std::string type;     ///< That of the emitted operator.
  std::string problem;  ///< `emit`'s first argument.
  std::string more_settings{};

  /// The sizes that `check` takes on its command line, of which the last may be left out.
  std::vector<std::pair<std::string, Index>> sizes;
  std::string arguments;  ///< Passes those `sizes` to the operator's `check`.

  std::string description;
};

/// Returns the kernel and the host's side, by their files' names.
std::map<std::string, std::string> host_files(const DeviceKernel& kernel, const Settings& settings,
                                              const HostFields& own);

// Each of these returns a value as C++.
std::string source_of(bool flag);
std::string source_of(DType dtype);
std::string source_of(GemmShape shape);

}  // namespace tilewright::ops::aicore::detail
