// Writes the folder of an emitted operator: its kernel, and the host's side.

#include "host_files.hpp"

#include <fstream>
#include <sstream>

namespace tilewright::ops::aicore {
namespace {

using tilewright::aicore::pto::joined;

/// This file lists a hash of each file that was written, so that a changed one is never replaced.
constexpr std::string_view hashes_file = ".tilewright";

constexpr std::string_view tiling_source =
    R"(// Written by Tilewright. This is the host's side of @NAME@.pto.
#pragma once

#include "tilewright/ops/aicore_emit.hpp"

/// Describes the kernel to Tilewright again. Its `tiling` is the tiling function, which
/// gives the cores, the tiling data and the workspace's size for a shape.
inline tilewright::Result<tilewright::ops::aicore::@TYPE@> @NAME@_kernel() {
  namespace tw = tilewright;
  tw::ops::aicore::Settings settings;
@SETTINGS@
  auto emitted = tw::ops::aicore::emit(@PROBLEM@, settings);
  if (emitted.ok() && emitted->kernel().fingerprint() != @FINGERPRINT@U)
    return tw::invalid_value("@NAME@.pto is from another version of Tilewright; emit it again");
  return emitted;
}
)";

constexpr std::string_view check_source =
    R"(// Written by Tilewright. It runs the kernel on device 0, and checks it: ./check [@USAGE@]

#include <acl/acl.h>

#include <cstdio>
#include <cstdlib>

#include "tiling.hpp"

extern "C" void launch_@NAME@(uint32_t cores, void* stream, void* const* arrays, void* tiling);

namespace tw = tilewright;

namespace {

#define REQUIRE(call) \
  if (const aclError error = (call); error != ACL_SUCCESS) fail(#call " gave " + std::to_string(error))

[[noreturn]] void fail(const std::string& message) {
  std::fprintf(stderr, "%s\n", message.c_str());
  std::exit(1);
}

void* allocate(std::size_t bytes) {
  void* memory = nullptr;
  if (bytes > 0) REQUIRE(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
  return memory;
}

void* upload(std::span<const std::byte> bytes, void* memory = nullptr) {
  if (memory == nullptr) memory = allocate(bytes.size());
  if (!bytes.empty()) REQUIRE(aclrtMemcpy(memory, bytes.size(), bytes.data(), bytes.size(), ACL_MEMCPY_HOST_TO_DEVICE));
  return memory;
}

/// `own` are the caller's arrays, which come before those of the workspace.
tw::Status run(const tw::aicore::DeviceLaunch& launch, std::span<const std::span<std::byte>> own) {
  aclrtStream stream = nullptr;
  REQUIRE(aclInit(nullptr));
  REQUIRE(aclrtSetDevice(0));
  REQUIRE(aclrtCreateStream(&stream));

  auto* const workspace = static_cast<std::byte*>(allocate(static_cast<std::size_t>(launch.workspace_bytes)));
  std::vector<void*> arrays;
  for (const tw::aicore::DeviceArray& array : launch.arrays) {
    arrays.push_back(array.workspace_offset
                         ? upload(std::as_bytes(std::span(array.contents)), workspace + *array.workspace_offset)
                         : upload(own[arrays.size()]));
  }
  void* const tiling = upload(std::as_bytes(std::span(launch.tiling)));

  launch_@NAME@(static_cast<uint32_t>(launch.cores), stream, arrays.data(), tiling);
  REQUIRE(aclrtSynchronizeStream(stream));
  for (std::size_t i = 0; i < own.size(); ++i)
    REQUIRE(aclrtMemcpy(own[i].data(), own[i].size(), arrays[i], own[i].size(), ACL_MEMCPY_DEVICE_TO_HOST));

  REQUIRE(aclrtDestroyStream(stream));
  REQUIRE(aclrtResetDevice(0));  // This frees the device's memory.
  REQUIRE(aclFinalize());
  return {};
}

}  // namespace

int main(int count, char** words) {
  tw::Index sizes[] = {@SIZES@};
  const int most = static_cast<int>(std::size(sizes));
  if (count != 1 && count != most && count != most + 1) fail("usage: check [@USAGE@]");
  for (int i = 1; i < count; ++i) sizes[i - 1] = std::atoll(words[i]);

  const auto emitted = @NAME@_kernel();
  if (!emitted.ok()) fail(emitted.status().message());
  const tw::Result<double> difference = emitted->check(@ARGUMENTS@, &run);
  if (!difference.ok()) fail(difference.status().message());
  std::printf("The results agree with the model's, within %.1e of the largest.\n", *difference);
}
)";

constexpr std::string_view building_note = R"(<!-- Written by Tilewright. -->
# Building this kernel

@DESCRIPTION@
The tiling function refuses a shape that it cannot serve.

**No kernel from Tilewright has run on a device, and the commands for CANN have not been tried.**

| file | what it is |
|---|---|
| `@NAME@.pto` | the kernel |
| `launch.cpp` | its launch, for CANN's compiler. It lists the arrays |
| `tiling.hpp` | the tiling function, which also gives the workspace's size |
| `check.cpp` | a program that launches it, and compares the results with the model's |

```sh
pip install ptoas
ptoas @NAME@.pto --pto-arch=@PTO_ARCH@ --pto-level=level3 -o @NAME@.cpp

source /usr/local/Ascend/ascend-toolkit/set_env.sh
bisheng -xcce --cce-aicore-arch=@CCE_ARCH@ -std=c++17 -O2 -fPIC -shared -I$ASCEND_HOME_PATH/include \
  -I$ASCEND_HOME_PATH/pkg_inc launch.cpp -o lib@NAME@.so

TILEWRIGHT=$(python -c 'import tilewright; print(tilewright.__path__[0])')
g++ -std=c++20 -O2 check.cpp -o check -I$TILEWRIGHT/include -I$ASCEND_HOME_PATH/include \
  -L. -l@NAME@ -L$TILEWRIGHT -ltilewright_aicore -ltilewright_ops -L$ASCEND_HOME_PATH/lib64 -lascendcl -lruntime
LD_LIBRARY_PATH=.:$LD_LIBRARY_PATH ./check
```

The kernel needs PTO's headers, `pto/pto-inst.hpp`. If your CANN lacks them, add those of `hw-native-sys/pto-isa`. All
the cores of a launch must run at once, so give it no more than the device has.
)";

std::string filled_in(std::string_view source, const std::map<std::string, std::string>& fields) {
  std::string text(source);
  for (const auto& [name, value] : fields) {
    for (std::size_t at = 0; (at = text.find("@" + name + "@", at)) != std::string::npos;)
      text.replace(at, name.size() + 2, value);
  }
  return text;
}

std::string quoted(std::string_view text) { return joined("\"", text, "\""); }

}  // namespace

namespace detail {

std::string source_of(Index number) { return std::to_string(number); }
std::string source_of(bool flag) { return flag ? "true" : "false"; }
std::string source_of(DType dtype) { return joined("tw::DType::", name_of(dtype)); }
std::string source_of(tilewright::aicore::Format format) {
  return joined("tw::aicore::Format::", name_of(format));
}
std::string source_of(GemmShape shape) {
  return joined("tw::GemmShape{", shape.m, ", ", shape.n, ", ", shape.k, "}");
}

std::string source_of(RuntimeSwizzle swizzle) {
  return joined("tw::RuntimeSwizzle{", swizzle.height,
                ", tw::Bands::", swizzle.direction == Bands::rows ? "rows}" : "columns}");
}

std::string settings_source(const Settings& settings) {
  std::string lines;
  const auto set = [&](std::string_view field, const std::string& value) {
    lines += joined("  settings.", field, " = ", value, ";\n");
  };
  const auto set_any = [&](std::string_view field, const auto& value) {
    if (value) set(field, source_of(*value));
  };
  const Choice& choice = settings.choice;
  const tilewright::aicore::Options& own = settings.on_chip;
  set("chip", quoted(settings.chip));
  set("choice.pipeline", quoted(choice.pipeline));
  set("choice.schedule", quoted(choice.schedule));
  set_any("choice.block", choice.block);
  set_any("choice.stages", choice.stages);
  set_any("choice.swizzle", choice.swizzle);
  set_any("choice.workers", choice.workers);
  set_any("on_chip.l0_tile", own.l0_tile);
  set_any("on_chip.l1_tile", own.l1_tile);
  set_any("on_chip.layout_a", own.layout_a);
  set_any("on_chip.layout_b", own.layout_b);
  set("on_chip.split_tail", source_of(own.split_tail));
  set("on_chip.through_ub", source_of(own.through_ub));
  set_any("on_chip.unit_flag", own.unit_flag);
  set_any("on_chip.shuffle_k", own.shuffle_k);
  set_any("on_chip.padding", own.padding);
  set_any("on_chip.across_blocks", own.across_blocks);
  set_any("on_chip.l0a_stages", own.l0a_stages);
  set_any("on_chip.l0b_stages", own.l0b_stages);
  set_any("on_chip.l0c_stages", own.l0c_stages);
  set_any("on_chip.preload_stages", own.preload_stages);
  set_any("on_chip.resident_depth", own.resident_depth);
  return lines;
}

std::map<std::string, std::string> host_files(const DeviceKernel& kernel, const Settings& settings,
                                              const HostFields& own) {
  const bool is_a2 = settings.chip == tilewright::arch::AtlasA2::chip.name;
  std::string usage;
  std::string sizes;
  for (const auto& size : own.sizes) {
    usage += &size == &own.sizes.back() ? joined("[", size.first, "]") : size.first + " ";
    sizes += joined(sizes.empty() ? "" : ", ", size.second);
  }
  const std::map<std::string, std::string> fields{
      {"NAME", kernel.name()},
      {"TYPE", own.type},
      {"SETTINGS", settings_source(settings) + own.more_settings},
      {"PROBLEM", own.problem},
      {"FINGERPRINT", std::to_string(kernel.fingerprint())},
      {"USAGE", usage},
      {"SIZES", sizes},
      {"ARGUMENTS", own.arguments},
      {"DESCRIPTION", own.description},
      {"PTO_ARCH", is_a2 ? "a3" : "a5"},
      {"CCE_ARCH", is_a2 ? "dav-c220" : "dav-c310"}};
  return {{kernel.name() + ".pto", kernel.text()},
          {"launch.cpp", kernel.launcher()},
          {"tiling.hpp", filled_in(tiling_source, fields)},
          {"check.cpp", filled_in(check_source, fields)},
          {"BUILDING.md", filled_in(building_note, fields)}};
}

}  // namespace detail

Status DeviceOperator::write(const std::filesystem::path& folder) const {
  if (folder.empty()) return invalid_value("the folder's name is empty");
  const auto entry = [](const std::string& name, const std::string& text) {
    return joined(name, " ", std::hash<std::string>()(text), "\n");
  };
  std::error_code error;
  const auto read = [&](std::string_view name) {
    std::ostringstream text;
    if (std::filesystem::is_regular_file(folder / name, error))
      text << std::ifstream(folder / name).rdbuf();
    return text.str();
  };
  std::map<std::string, std::string> all = files();
  const std::string known = read(hashes_file);
  std::string hashes;
  for (const auto& [name, text] : all) {
    hashes += entry(name, text);
    if (std::filesystem::exists(folder / name, error) &&
        known.find(entry(name, read(name))) == std::string::npos)
      return invalid_value((folder / name).string(),
                           " is not as Tilewright wrote it, and would be replaced; remove it, or "
                           "give another folder");
  }
  all.emplace(hashes_file, hashes);
  if (std::filesystem::create_directories(folder, error); error)
    return invalid_value("the folder ", folder.string(), " cannot be made: ", error.message());
  for (const auto& [name, text] : all) {
    if (!(std::ofstream(folder / name) << text << std::flush))
      return invalid_value((folder / name).string(),
                           " cannot be written: ", std::generic_category().message(errno));
  }
  return {};
}

}  // namespace tilewright::ops::aicore
