// A tuning file with any damage.

#include <fstream>

#include "support/hostile.hpp"
#include "tilewright/ops/explain.hpp"
#include "tilewright/ops/tuning.hpp"

namespace tilewright::test {
namespace {

class FuzzedTuningFile : public ::testing::Test {
 protected:
  ~FuzzedTuningFile() override { std::filesystem::remove(path); }

  std::string contents() const {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  void write(const std::string& text) const { std::ofstream(path, std::ios::binary) << text; }

  static ops::Tuned row(Index m, const Choice& choice) {
    return {{Isa::portable, 2, {{m, 40, 50}}, choice, {}}, 1e-3, 2e-3};
  }

  /// For products of 9 and 20 rows.
  std::string sound_file() const {
    const RuntimeSwizzle swizzle{2, Bands::columns};
    EXPECT_OK(ops::save_tuning(
        path, std::array{row(9, {"preload_async", "stream_k", {{4, 16, 16}}, swizzle, 2, 3}),
                         row(20, {"few_rows", "split_k", {{8, 32, 32}}, swizzle, 3})}));
    return contents();
  }

  static void damage(std::string& text, Draws& draws) {
    const auto place = [&] {
      return static_cast<std::size_t>(draws.up_to(std::ssize(text) + 1) - 1);
    };
    const std::size_t at = place();
    const std::size_t cell = text.find_last_of(",\n", at) + 1;
    const std::size_t length = text.find_first_of(",\n", cell) - cell;
    switch (draws.up_to(8)) {
      case 1:
        text.replace(at, 1, 1, static_cast<char>(draws.up_to(256)));
        break;
      case 2:
        text.erase(at, static_cast<std::size_t>(draws.up_to(draws.one_in(9) ? 999 : 9)));
        break;
      case 3:
        text.insert(at, text.substr(place(), static_cast<std::size_t>(draws.up_to(200))));
        break;
      case 4:
        text.insert(draws.one_in(4) ? 0 : at,
                    draws.among(std::array{"\"", "\"\"", ",", ";", "\t", "\r", "\n", " ", "sep=",
                                           "\xFF\xFE", "\xFE\xFF", "\xEF\xBB\xBF", "\xC2\xA0"}));
        break;
      case 5:
        text.replace(cell, length,
                     draws.among(std::array{"", "auto", "small", "padded", "tail_split_k", "amx",
                                            "packed", "bf16", "1e3", "1e400", "-1e3", "e", "nan",
                                            "4.000", "1.024", ".", "0x10"}));
        break;
      default:
        text.replace(cell, length, std::to_string(hostile_number(draws, 16)));
    }
  }

  static void expect_right_products(const Tuning& tuning) {
    ThreadPool pool(2);
    for (const Index m : {9, 20}) {
      const TestMatrix a = TestMatrix(m, 50).randomize(1);
      const TestMatrix b = TestMatrix(50, 40).randomize(2);
      const TestMatrix out(m, 40);
      ASSERT_OK(ops::matmul(a.array(), b.array(), out.array(),
                            {.execution = {{&pool, Isa::portable}, {}, &tuning}}));
      EXPECT_TRUE(is_product(out, a, b));
    }
  }

  const std::filesystem::path path =
      ::testing::TempDir() + "tilewright_fuzz_" + std::to_string(getpid()) + ".csv";
};

TEST_F(FuzzedTuningFile, IsUsedForThoseProductsWhileItIsSound) {
  sound_file();
  const Result<Tuning> tuning = ops::load_tuning(path);
  ThreadPool pool(2);
  EXPECT_EQ(
      ops::explain({{9, 40, 50}}, {{&pool, Isa::portable}, {}, &*tuning})->plan.choice().pipeline,
      "preload_async");
}

TEST_F(FuzzedTuningFile, GivesRightProductsOrAnErrorWithItsLineAndIsThenKept) {
  const std::string sound = sound_file();
  const std::array added{row(3, {"small", "data_parallel", {{4, 16, 16}}, RuntimeSwizzle{}, 1})};
  std::array<int, 2> outcomes{};
  for (unsigned seed = 0; seed < trials(2000) && !HasFailure(); ++seed) {
    Draws draws(seed);
    std::string text = sound;
    for (Index changes = draws.up_to(3); changes > 0; --changes) damage(text, draws);
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ":\n" << text);
    write(text);
    const Result<Tuning> tuning = ops::load_tuning(path);
    ++outcomes[tuning.ok() ? 0 : 1];
    if (tuning.ok()) {
      expect_right_products(*tuning);
      if (!draws.one_in(5)) continue;  // Saving waits for the disk.
      ASSERT_OK(ops::save_tuning(path, added));
      const Result<Tuning> again = ops::load_tuning(path);
      ASSERT_OK(again.status());
      EXPECT_GE(again->size(), std::max<Index>(tuning->size(), 1));
    } else if (!text.empty()) {
      EXPECT_TRUE(fails_with(tuning.status(), path.string() + ", line "));
      EXPECT_FALSE(ops::save_tuning(path, added).ok());
      EXPECT_EQ(contents(), text);
    }
  }
  EXPECT_GT(std::ranges::min(outcomes), 0);
}

}  // namespace
}  // namespace tilewright::test
