#pragma once

#include <map>

#include "tilewright/aicore/arch/listing.hpp"

namespace tilewright::aicore {
namespace detail {

/// What an operation does besides reading and writing its tiles.
struct Modifiers {
  bool is_built_in = true;  ///< Only the library's own operations can be emitted.
  bool hf32 = false;
  bool relu = false;
  f32 scale = 1;

  /// A function of an epilogue has the number of its step there, and may take numbers in place of
  /// tiles.
  int step = -1;
  std::array<std::optional<f32>, 3> numbers{};
};

inline constexpr Modifiers no_modifiers{};

}  // namespace detail

/// A program as its author wrote it: with whole tiles, names, and the sections that its loops
/// repeat. A Listing keeps only what checks and times need. `emit` reads this, and its fields are
/// internal.
struct Transcript {
  struct Entry {
    enum class Kind : std::uint8_t { instruction, begin_section, end_section };

    Kind kind;
    detail::Instruction instruction{};
    const char* name = nullptr;
    const char* title = nullptr;
  };

  struct Operation {
    const char* name;
    std::vector<Tile> reads;
    std::vector<Tile> writes;
    bool adds;
    detail::Modifiers modifiers;
  };

  /// A flag says that `buffer` is in `state`.
  struct Meaning {
    const char* buffer = nullptr;
    const char* state = nullptr;
  };

  /// Without this, running the program only completes the transcript, and reports nothing.
  bool is_checked = true;

  Chip chip{};
  std::vector<std::vector<Entry>> cores{};
  std::vector<Operation> operations{};
  std::vector<detail::Flag> flags{};
  std::map<int, Meaning> meanings{};  ///< By the flags' keys.
  std::vector<detail::RecordedArray> arrays{};
  std::map<int, Tile> scratch{};  ///< By the vector cores' numbers.
};

}  // namespace tilewright::aicore
