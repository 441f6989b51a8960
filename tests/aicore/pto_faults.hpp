#pragma once

#include <gtest/gtest.h>

#include <regex>
#include <span>

#include "tilewright/core/function_ref.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::test {

/// A change to an emitter's text, and the error that it must lead to.
struct Fault {
  const char* pattern;
  const char* replacement;
  const char* error;
};

/// `run` must pass the text as it is, and fail it with each fault.
inline void expect_caught(std::span<const Fault> faults, const std::string& text,
                          FunctionRef<Status(const std::string&)> run) {
  ASSERT_EQ(run(text).message(), "");
  for (const auto& [pattern, replacement, error] : faults) {
    const Status status = run(std::regex_replace(text, std::regex(pattern), replacement));
    EXPECT_NE(status.message().find(error), std::string::npos)
        << pattern << ": " << status.message();
  }
}

}  // namespace tilewright::test
