#pragma once

#include <algorithm>
#include <ostream>

#include "tilewright/aicore/arch/listing.hpp"

namespace tilewright::aicore {

/// The time taken by one operation, or by a run of instructions that the scalar pipe issues. Times
/// are in microseconds from the launch.
struct Span {
  const char* name;
  Port port;
  double begin;
  double end;
};

/// How a program ran on the model. Every time is an estimate.
struct Report {
  std::string_view chip{};
  Index cores = 0;  ///< This many cube cores of each card had a program.
  Index cards = 1;
  double microseconds = 0;
  double launch_microseconds = 0;  ///< The part of the time that the launch takes.
  double start_microseconds = 0;   ///< The first instruction comes then, after the cold start.

  /// The spans end then. It is less than `microseconds` if only a sample of the work was run.
  double traced_microseconds = 0;

  double bytes_read = 0;     ///< All cores together read this much through L2.
  double bytes_from_gm = 0;  ///< This part of `bytes_read` missed in L2.
  double bytes_on_links = 0;

  std::vector<double> barriers{};  ///< When the first card passed each barrier.
  std::vector<Span> spans{};       ///< The spans of each pipe are in order of time.

  /// Returns the fraction of the time for which a pipe is busy, as a mean over the cores. If both
  /// kinds of core have the pipe, the busier kind counts.
  double busy(Pipe pipe) const {
    double of_cubes = 0;
    double of_vectors = 0;
    for (const Span& span : spans) {
      if (span.port.pipe != pipe) continue;
      (detail::is_cube_core(span.port.core) ? of_cubes : of_vectors) += span.end - span.begin;
    }
    const double most = std::max(of_cubes, of_vectors / 2);
    return most > 0 ? most / (detail::real(cores * cards) * traced_microseconds) : 0;
  }

  /// Adds the time of work that a sample left out, and bytes in proportion.
  void extrapolate(double more_microseconds) {
    if (more_microseconds <= 0) return;
    const double factor = 1 + more_microseconds / (microseconds - start_microseconds);
    microseconds += more_microseconds;
    for (double* bytes : {&bytes_read, &bytes_from_gm, &bytes_on_links}) *bytes *= factor;
  }

  /// Names the busiest pipe's kind: "cube", "vector", "transfer" or "scalar".
  std::string_view bound() const {
    const Pipe busiest = std::ranges::max(all_pipes, {}, [&](Pipe pipe) { return busy(pipe); });
    if (busiest == Pipe::cube) return "cube";
    if (busiest == Pipe::vector) return "vector";
    return busiest == Pipe::scalar ? "scalar" : "transfer";
  }

  /// Writes the spans as JSON for Perfetto, with a process for each core and a thread for each
  /// pipe.
  void write_trace(std::ostream& out) const {
    out << R"({"displayTimeUnit":"ns","otherData":{"modelled":")" << chip
        << R"("},"traceEvents":[)";
    const char* separator = "\n";
    const auto begin_event = [&](char kind, std::string_view name, Port port) -> std::ostream& {
      return out << std::exchange(separator, ",\n") << R"({"ph":")" << kind << R"(","name":")"
                 << escaped(name) << R"(","pid":)" << std::to_string(port.core + 1) << R"(,"tid":)"
                 << std::to_string(10 * (port.core + 1) + static_cast<int>(port.pipe));
    };
    std::vector<std::array<bool, all_pipes.size()>> named(
        static_cast<std::size_t>(cards * cores * detail::cores_in_a_group));
    const detail::Names names{static_cast<int>(cores), static_cast<int>(cards)};
    for (const auto& [name, port, begin, end] : spans) {
      auto& pipes = detail::nth(named, port.core);
      if (std::ranges::count(pipes, true) == 0) {
        begin_event('M', "process_name", port) << R"(,"args":{"name":")" << names.core(port.core)
                                               << " (model of " << chip << R"x()"}})x";
      }
      if (!std::exchange(pipes[static_cast<std::size_t>(port.pipe)], true))
        begin_event('M', "thread_name", port)
            << R"(,"args":{"name":")" << name_of(port.pipe) << R"("}})";
      // Both ends are rounded to nanoseconds first, so that neighbours cannot overlap.
      const Index from = std::llround(1000 * begin);
      begin_event('X', name, port) << R"(,"ts":)" << as_microseconds(from) << R"(,"dur":)"
                                   << as_microseconds(std::llround(1000 * end) - from) << '}';
    }
    out << "\n]}\n";
  }

 private:
  /// Formats with three decimals, whatever the stream's locale and precision are.
  static std::string as_microseconds(Index nanoseconds) {
    return std::to_string(nanoseconds / 1000) + "." +
           std::to_string(1000 + nanoseconds % 1000).substr(1);
  }

  static std::string escaped(std::string_view text) {
    std::string result;
    for (const char letter : text) {
      if (letter == '"' || letter == '\\') result += '\\';
      result += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
    return result;
  }
};

}  // namespace tilewright::aicore
