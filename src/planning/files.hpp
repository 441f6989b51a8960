#pragma once

#include <filesystem>
#include <string>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::ops::detail {

/// The whole of a regular file of at most `most_bytes`.
Result<std::string> read_file(const std::filesystem::path& path, Index most_bytes);

/// Whether the file, if it exists, and its folder may be written.
Status check_replaceable(const std::filesystem::path& path);

/// Replaces a file with what `new_contents` gives, whole or not at all. Other processes' calls wait
/// meanwhile, so it may read the file and lose nothing. Links are followed and permissions kept.
Status replace_file(const std::filesystem::path& path,
                    FunctionRef<Result<std::string>()> new_contents);

}  // namespace tilewright::ops::detail
