#pragma once

#include "code.hpp"
#include "tilewright/ops/aicore_emit.hpp"

namespace tilewright::aicore::pto {

/// A tile that a statement has defined.
struct Operand {
  std::string name;
  std::string type;
};

/// Returns the holes for a buffer's rows and columns. Equal names tell which sizes belong together.
std::array<std::string_view, 2> size_holes(std::string_view buffer);

std::string_view type_name(DType dtype);

/// Turns a name into one that PTO takes, such as `slot_of_partial_sums`.
std::string identifier(std::string_view name);

/// The kernel's pointers to GM. Each of the caller's arrays has one for all its views. The
/// workspace's arrays of one name share one, and lie one below the other.
///
/// PTO sees what is behind a pointer as one matrix of lines, which are its rows, its columns, or
/// its columns of fractals.
class Pointers {
 public:
  struct Pointer {
    std::string name;
    DType dtype;
    Format format;
    bool is_workspace;
    bool is_written = false;
    std::array<bool, sides.size()> is_used{};
  };

  /// Where one program's arrays lie behind the pointers.
  class Placed {
   public:
    Placed(const Pointers& pointers, const Transcript& transcript);

    /// Defines a pointer's view, for all later statements.
    Statement view(std::size_t pointer) const;

    /// Defines a tile of GM as a part of its pointer's view. It is copied from or to `near`.
    Operand part(Statement& statement, const Tile& tile, const Tile& near) const;

    /// The sizes of the arrays, and their places in the workspace.
    void describe(DeviceLaunch& launch) const;

   private:
    struct Extent {
      Index lines = 0;
      Index pitch = 1;
    };

    struct Array {
      std::size_t pointer;
      Index first_line;
      Index pitch;
      Index lead;  // The elements before it, in the array that it is a view of.
      std::shared_ptr<const std::vector<f32>> constants;
    };

    const std::vector<Pointer>& pointers_;
    std::vector<Extent> extents_;
    std::vector<Index> bytes_;
    std::map<int, Array> arrays_;
  };

  /// Adds the pointers that a program needs. The caller's arrays stay before the workspace's, and
  /// named ones in their order.
  void add(const Transcript& transcript);

  /// Refuses a named array that has no pointer, as the later ones would then move up.
  void require_all_used() const;

  const std::vector<Pointer>& all() const { return pointers_; }

 private:
  std::vector<Pointer> pointers_;
  std::vector<std::string> parameters_;
};

}  // namespace tilewright::aicore::pto
