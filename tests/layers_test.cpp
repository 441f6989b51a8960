#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace {

namespace fs = std::filesystem;

/// What each layer may include, beside what those include.
std::vector<std::string> layers_below(const std::string& layer) {
  const std::map<std::string, std::vector<std::string>> below{
      {"core", {}},
      {"arch", {"core"}},
      {"tile", {"arch"}},
      {"epilogue", {"tile", "runtime"}},
      {"schedule", {"core"}},
      {"runtime", {"arch"}},
      {"block", {"epilogue"}},
      {"kernel", {"block", "schedule"}},
      {"weights", {"block"}},
      {"device", {"kernel", "weights"}},
      {"comm", {"runtime"}},
      {"gemm", {"device"}},
      {"attention", {"device"}},
      {"ffn", {"device"}},
      {"moe", {"ffn"}},
      {"recurrent", {"device"}},
      {"dist", {"moe", "comm"}},
      {"ops", {"gemm", "attention", "dist"}}};
  return below.at(layer);
}

bool may_include(const std::string& layer, const std::string& other) {
  bool allowed = layer == other;
  for (const std::string& next : layers_below(layer)) allowed |= may_include(next, other);
  return allowed;
}

/// The AI Core's folders count as the layers that they mirror. Its device/ is the GEMM's, and its
/// launch/ is the device layer.
/// Two operators keep their fronts in device/, where users include them from.
std::string layer_of(const fs::path& header) {
  if (header == "device/gemm.hpp" || header == "device/attention.hpp") return header.stem();
  if (*header.begin() != "aicore") return *header.begin();
  const std::string mirrored = *std::next(header.begin());
  return mirrored == "device" ? "gemm" : mirrored == "launch" ? "device" : mirrored;
}

struct Line {
  std::string layer;
  std::string file;
  std::string text;
};

std::vector<Line> header_lines() {
  const fs::path root = TILEWRIGHT_HEADERS;
  std::vector<Line> lines;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
    const fs::path relative = entry.path().lexically_relative(root);
    if (!entry.is_regular_file() || !relative.has_parent_path()) continue;
    std::ifstream file(entry.path());
    for (std::string text; std::getline(file, text);)
      lines.push_back({layer_of(relative), relative, text});
  }
  return lines;
}

TEST(Layers, TheRuleRefusesUpwardAndSidewaysIncludes) {
  EXPECT_TRUE(may_include("kernel", "arch"));
  EXPECT_FALSE(may_include("tile", "epilogue"));
  EXPECT_FALSE(may_include("schedule", "runtime"));
  EXPECT_FALSE(may_include("device", "attention"));
}

TEST(Layers, IncludeOnlyWhatIsBelowThem) {
  const std::string directive = "#include \"tilewright/";
  int includes = 0;
  for (const auto& [layer, file, text] : header_lines()) {
    if (!text.starts_with("#include \"") && !text.starts_with("#include <tilewright")) continue;
    ASSERT_TRUE(text.starts_with(directive)) << file << ": " << text;
    const std::string path = text.substr(directive.size());
    EXPECT_TRUE(may_include(layer, layer_of(path.substr(0, path.find('"')))))
        << file << ": " << text;
    ++includes;
  }
  EXPECT_GT(includes, 50);
}

TEST(Layers, OnlyTheModelOfTheAiCoreIncludesIt) {
  int includes = 0;
  for (const auto& [layer, file, text] : header_lines()) {
    if (!text.starts_with("#include") || text.find("aicore") == std::string::npos) continue;
    EXPECT_NE(file.find("aicore"), std::string::npos) << file << ": " << text;
    ++includes;
  }
  EXPECT_GT(includes, 20);
}

TEST(Layers, OnlyArchNamesAModelOfCpu) {
  int in_arch = 0;
  for (const auto& [layer, file, text] : header_lines()) {
    for (const char* model : {"Zen", "Lake", "Rapids", "Haswell", "Neoverse", "Cortex"}) {
      if (text.find(model) == std::string::npos) continue;
      EXPECT_EQ(layer, "arch") << file << ": " << text;
      ++in_arch;
    }
  }
  EXPECT_GT(in_arch, 5);
}

TEST(Layers, IntrinsicsAndAssemblyAreOnlyInArch) {
  int in_arch = 0;
  for (const auto& [layer, file, text] : header_lines()) {
    for (const char* mark :
         {"intrin.h>", "arm_neon.h>", "_mm_", "_mm256_", "_mm512_", " asm(", " asm "}) {
      if (text.find(mark) == std::string::npos) continue;
      EXPECT_EQ(layer, "arch") << file << ": " << text;
      ++in_arch;
    }
  }
  EXPECT_GT(in_arch, 50);
}

}  // namespace
