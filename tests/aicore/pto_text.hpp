#pragma once

#include <algorithm>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace tilewright::test {

/// One line of PTO, cut into words.
struct PtoLine {
  std::string text;
  std::string result;  ///< The value or the type's alias that it defines.
  std::string operation;
  std::vector<std::string> words;   ///< All that follow the operation.
  std::vector<std::string> values;  ///< Those of the words that name a value.
  std::vector<PtoLine> region;

  bool has(std::string_view word) const { return std::ranges::count(words, word) > 0; }

  const std::string& after(std::string_view word) const {
    return words.at(static_cast<std::size_t>(std::ranges::find(words, word) - words.begin()) + 1);
  }
};

/// Reads lines up to the end of a region.
inline std::vector<PtoLine> read_pto(std::istream& in) {
  std::vector<PtoLine> lines;
  for (std::string text; std::getline(in, text);) {
    text = text.substr(0, text.find("//"));
    std::string spaced = text;
    std::ranges::replace_if(
        spaced,
        [](char own) {
          return std::string_view("()[]<>{},:=").find(own) != std::string_view::npos;
        },
        ' ');
    std::istringstream stream(spaced);
    std::vector<std::string> words{std::istream_iterator<std::string>(stream), {}};
    if (words.empty() && text.ends_with('}')) break;
    if (words.empty()) continue;

    PtoLine& line = lines.emplace_back(PtoLine{text, {}, {}, {}, {}, {}});
    auto word = words.begin();
    if (word->starts_with('%') || word->starts_with('!')) line.result = *word++;
    line.operation = *word++;
    line.words.assign(word, words.end());
    std::ranges::copy_if(line.words, std::back_inserter(line.values),
                         [](const std::string& own) { return own.starts_with('%'); });
    if (text.ends_with('{')) line.region = read_pto(in);
  }
  return lines;
}

}  // namespace tilewright::test
