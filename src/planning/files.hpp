#pragma once

#include <filesystem>
#include <string>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::ops::detail {

/// Reads the whole of a regular file, which must have at most `most_bytes`.
Result<std::string> read_file(const std::filesystem::path& path, Index most_bytes);

/// Checks that the file, if it exists, and its folder may be written.
Status check_replaceable(const std::filesystem::path& path);

/// Atomically replaces a file with what `new_contents` returns. Other processes' calls wait
/// meanwhile, so that may read the file and lose no update. Links are followed and permissions
/// kept.
Status replace_file(const std::filesystem::path& path,
                    FunctionRef<Result<std::string>()> new_contents);

}  // namespace tilewright::ops::detail
