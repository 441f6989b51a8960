#pragma once

#include <fstream>
#include <map>
#include <string>

namespace tilewright {
namespace detail {

inline std::string read_cpu_name(const std::string& path = "/proc/cpuinfo") {
  std::map<std::string, std::string> fields;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const std::size_t value = line.find(": ");
    if (value == std::string::npos) continue;
    const std::string text = line.substr(value + 2);
    fields[line.substr(0, line.find_first_of("\t:"))] =
        text.substr(0, text.find_last_not_of(' ') + 1);
  }
  if (fields.contains("cpu family")) {
    return fields["model name"] + " (family " + fields["cpu family"] + " model " + fields["model"] +
           ")";
  }
  if (!fields.contains("CPU part")) return "unknown";
  return "Arm (implementer " + fields["CPU implementer"] + " part " + fields["CPU part"] + ")";
}

}  // namespace detail

/// Returns the CPU's name with its family and model, as virtual machines give many CPUs one name.
/// Tuning files are keyed by it, so its form must not change.
inline const std::string& cpu_name() {
  static const auto* const name = new std::string(detail::read_cpu_name());
  return *name;
}

}  // namespace tilewright
