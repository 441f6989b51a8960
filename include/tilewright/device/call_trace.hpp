#pragma once

#include "tilewright/device/launch_memory.hpp"
#include "tilewright/runtime/trace.hpp"

namespace tilewright::detail {

/// Gathers one launch's timelines for the process's trace, if there is one.
class CallTrace {
 public:
  CallTrace(bool wanted, int workers) {
    if (!wanted) return;
    timelines_.resize(static_cast<std::size_t>(workers));
    begin_ = Timeline::now();
  }

  /// One for each worker, or null.
  Timeline* timelines() { return timelines_.empty() ? nullptr : timelines_.data(); }

  void finish(std::span<const Job> jobs, bool grouped) const {
    if (!timelines_.empty()) record(jobs, grouped);
  }

 private:
  /// Several groups are described by the first, which is the largest.
  [[gnu::cold, gnu::noinline]] void record(std::span<const Job> jobs, bool grouped) const {
    const Index end = Timeline::now();
    double operations = 0;
    double bytes = 0;
    for (const Job& job : jobs) {
      operations += job.recipe.work.operations();
      bytes += job.recipe.work.bytes_moved();
    }
    const kernel::detail::GemmRecipe& first = jobs.front().recipe;
    std::string text;
    const auto name = [&](const char* key, std::string_view value) {
      text.append("\"").append(key).append("\":\"").append(value).append("\",");
    };
    const auto number = [&](const char* key, auto value) {
      text.append("\"").append(key).append("\":");
      text.append(std::to_string(static_cast<Index>(value))).append(",");
    };
    number("m", first.work.shape.m);
    number("n", first.work.shape.n);
    number("k", first.work.shape.k);
    number("matrices", grouped ? std::ssize(jobs) : first.work.batches);
    name("a", name_of(first.work.a.dtype));
    name("b", first.work.encoding ? first.work.encoding->format : name_of(first.work.b.dtype));
    name("pipeline", first.pipeline);
    name("schedule", first.schedule);
    number("workers", timelines_.size());
    number("operations", operations);
    number("bytes", bytes);
    text.pop_back();
    TraceFile::instance().record(grouped ? "grouped_gemm" : "gemm", text, begin_, end, timelines_);
  }

  std::vector<Timeline> timelines_;
  Index begin_ = 0;
};

}  // namespace tilewright::detail
