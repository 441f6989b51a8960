#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "tilewright/aicore/arch/listing.hpp"

namespace tilewright::aicore {
namespace detail {

/// For each input of a function, whether it is repeated down the rows, and along the columns.
using Broadcasts = std::array<std::array<bool, 2>, 3>;

/// What an operation does besides reading and writing its tiles.
struct Modifiers {
  bool is_built_in = true;  ///< Only the library's own operations can be emitted.
  bool hf32 = false;
  bool relu = false;
  f32 scale = 1;

  /// A function's first read is its result, and it may take numbers in place of tiles. An
  /// epilogue's has the number of its step there, and a tile program's has its broadcasts.
  bool is_function = false;
  bool is_elementwise = false;
  std::array<std::optional<f32>, 3> numbers{};
  int step = -1;
  Broadcasts broadcasts{};
};

inline constexpr Modifiers no_modifiers{};

/// What some examples show of the shapes that one emitted tile program serves.
struct Bin {
  /// The rows and the columns that each operand has had. block/binning.hpp fills and applies them.
  std::unordered_map<std::uint64_t, std::array<Range, 2>> extents{};

  std::set<std::string> titles{};  ///< Those of the kernel's sections, once it has been written.
};

}  // namespace detail

/// What a section holds.
enum class Form : std::uint8_t {
  sequence,
  fenced,     ///< A sequence. For emitted code, inserted flags cross its bounds only at its ends.
  choice,     ///< One section, of several that might have been there.
  any_order,  ///< Instructions whose order does not matter.
};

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
    Form form = Form::sequence;
  };

  /// Most of an operation's places for tiles are unused, so those at the end take no memory.
  struct Tiles {
    std::vector<Tile> used;

    explicit Tiles(std::span<const Tile* const> all) {
      while (!all.empty() && all.back()->memory == Memory::global && all.back()->empty())
        all = all.first(all.size() - 1);
      used.reserve(all.size());
      for (const Tile* tile : all) used.push_back(*tile);
    }

    const Tile& operator[](std::size_t i) const {
      static constexpr Tile none{};
      return i < used.size() ? used[i] : none;
    }
  };

  struct Operation {
    const char* name;
    Tiles reads;
    Tiles writes;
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

  /// A tile program is lowered to fit `bin`. With `learner`, it only adds its extents to that one.
  const detail::Bin* bin = nullptr;
  detail::Bin* learner = nullptr;

  Chip chip{};
  std::vector<std::vector<Entry>> cores{};
  std::vector<Operation> operations{};
  std::vector<detail::Flag> flags{};
  std::map<int, Meaning> meanings{};  ///< By the flags' keys.
  std::vector<detail::RecordedArray> arrays{};
  std::map<int, Range> scratch{};         ///< The bytes of UB, by the vector cores' numbers.
  std::vector<std::string> parameters{};  ///< The names that a tile program's caller has given.
  std::set<std::string> texts{};
  double microseconds = 0;  ///< The modelled time, if it is checked.

  /// Returns a name or a title that lives as long as this does.
  const char* keep(std::string text) { return texts.insert(std::move(text)).first->c_str(); }
};

}  // namespace tilewright::aicore
