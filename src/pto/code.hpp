#pragma once

#include <unordered_map>

#include "tilewright/aicore/arch/transcript.hpp"
#include "tilewright/runtime/allocation.hpp"

// PTO is made from a recorded program in four steps:
//
// - translator.hpp turns each core's instructions into Code, a flat list of PTO's statements.
// - outline.hpp finds the loops and branches that all the Code of some example shapes follows.
// - variables.hpp finds how each number in it can be computed, or else stores it in tiling data.
// - printer.hpp writes that as text.
//
// The tiling data for another shape comes from the same steps, which then only check what they had
// found. So the text and the data together always give the Code of a program that the model has
// checked.

namespace tilewright::aicore::pto {

using detail::nth;

template <class... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  throw tilewright::detail::Refusal(invalid_value(pieces...));
}

/// Joins strings and integers.
template <class... Pieces>
std::string joined(const Pieces&... pieces) {
  std::string text;
  const auto add = [&]<class Piece>(const Piece& piece) {
    if constexpr (std::is_integral_v<Piece>) {
      text += std::to_string(piece);
    } else {
      text += piece;
    }
  };
  (add(pieces), ...);
  return text;
}

/// Lines of PTO with holes for the numbers that may differ each time that they run. The hole
/// `$name` is an index, and `$!name` is an i64. A number that never differs is written as `%c1`.
///
/// A line may define `%name#1` for the later lines. The printer drops the suffix, and makes the
/// name unique.
struct Statement {
  std::string text;
  std::vector<Index> values;

  template <class... Pieces>
  void line(const Pieces&... pieces) {
    text += joined(pieces..., "\n");
  }
};

/// Returns the length of the name at the start of `text`.
inline std::size_t name_length(std::string_view text) {
  return std::min(text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_"), text.size());
}

/// Numbers the texts of statements and the headings of sections, which are "name: title", and names
/// the types of tiles.
class Vocabulary {
 public:
  int number_of(const std::string& text) {
    const auto [found, is_new] = numbers_.try_emplace(text, texts_.size());
    if (is_new) texts_.push_back(text);
    return found->second;
  }

  const std::string& text(int number) const { return nth(texts_, number); }

  /// Returns an alias such as `!a_l1` for the type of a buffer.
  const std::string& alias(const std::string& buffer, const std::string& type) {
    auto& own = aliases_[buffer];
    const auto [found, is_new] = own.try_emplace(type);
    if (is_new)
      found->second = own.size() == 1 ? "!" + buffer : joined("!", buffer, "_", own.size());
    return found->second;
  }

  /// Returns a line that defines each alias.
  std::string definitions() const {
    std::string lines;
    for (const auto& [buffer, own] : aliases_) {
      for (const auto& [type, name] : own) lines += joined(name, " = ", type, "\n");
    }
    return lines;
  }

 private:
  std::unordered_map<std::string, int> numbers_;
  std::vector<std::string> texts_;
  std::map<std::string, std::map<std::string, std::string>> aliases_;
};

/// What one core runs, without loops.
struct Code {
  struct Token {
    enum class Kind : std::uint8_t { statement, begin_section, end_section };

    Kind kind;
    int text = 0;
    Form form = Form::sequence;
  };

  std::vector<Token> tokens;
  std::vector<Index> values;  ///< Those of all the statements, in their order.
  Index example = 0;          ///< The number of the shape that it is for.

  /// Statements that a section in any order must have, by its title, even if no example runs them.
  std::map<int, std::vector<int>> spares;
};

/// The cube cores run one part of a kernel's text, and the vector cores run the other.
enum Side : std::uint8_t { cube_side, vector_side };

inline constexpr std::array sides{cube_side, vector_side};

/// The tiling data begins with where each side's records are, and then has the bits of these. ptoas
/// 0.80 would turn such a constant into C++ that does not compile.
inline constexpr std::array<std::pair<const char*, f32>, 3> numbers_in_data{
    {{"infinity", std::numeric_limits<f32>::infinity()},
     {"minus_infinity", -std::numeric_limits<f32>::infinity()},
     {"nan", std::numeric_limits<f32>::quiet_NaN()}}};

constexpr Side side_of(int core) { return detail::is_cube_core(core) ? cube_side : vector_side; }

}  // namespace tilewright::aicore::pto
