#pragma once

#include <bit>

#include "tilewright/aicore/tile/instructions.hpp"

// What a tile program asks of one group of cores, before anything has been given a place or an
// order. pipelining.hpp orders it, placement.hpp places its values, and the stages record it.

namespace tilewright::aicore::detail {

struct Extents {
  Index rows = 0;
  Index columns = 0;

  bool operator==(const Extents&) const = default;
};

/// Returns the rows or columns that a buffer has room for. In emitted code that is the `most` of
/// all the shapes of a Bin. Otherwise `most` is 0.
inline Index room_for(Index extent, Index most) {
  if (most == 0) return extent;
  return extent <= most ? most
                        : static_cast<Index>(std::bit_ceil(static_cast<std::size_t>(extent)));
}

inline Extents larger(Extents x, Extents y) {
  return {std::max(x.rows, y.rows), std::max(x.columns, y.columns)};
}

/// A matrix that nodes read and write.
struct Value {
  DType dtype;

  /// If it is the caller's, these of the Dataflow's pieces hold its rows, one below the other.
  /// Otherwise it is a temporary.
  Range pieces{};
  const char* name = nullptr;  ///< Only in emitted code.

  bool is_external() const { return pieces.size > 0; }
};

/// Along which axis an operand is cut, when its node is done a strip at a time.
enum class Cut : std::uint8_t { rows, columns, none };

/// A rectangle of a Value, or a number.
struct Operand {
  int value = -1;
  Range rows{0, 1};
  Range columns{0, 1};
  f32 number = 0;
  Cut cut = Cut::rows;
  bool reads = true;
  bool writes = false;
  bool is_transposed = false;  ///< Only for a product.
  Extents most{};              ///< For `room_for`, before any transposition.

  Extents room() const {
    return {room_for(rows.size, most.rows), room_for(columns.size, most.columns)};
  }
  Index height() const { return is_transposed ? columns.size : rows.size; }
  Index width() const { return is_transposed ? rows.size : columns.size; }
  bool empty() const { return rows.size == 0 || columns.size == 0; }

  /// The ranges count from its corner, after any transposition.
  Operand slice(Range down, Range across) const {
    if (is_transposed) std::swap(down, across);
    Operand part = *this;
    part.rows = rows.part(down.begin, down.size);
    part.columns = columns.part(across.begin, across.size);
    return part;
  }

  Operand transposed() const {
    Operand turned = *this;
    turned.is_transposed = !is_transposed;
    return turned;
  }

  Operand cut_along(Cut axis) const {
    Operand own = *this;
    own.cut = axis;
    return own;
  }

  bool is_same(const Operand& other) const {
    return value == other.value && rows == other.rows && columns == other.columns;
  }
};

/// One step of the work. Its first operand is its result.
struct Node {
  enum class Kind : std::uint8_t { vector, product, barrier };

  Kind kind;
  Range operands{};  ///< Among the Dataflow's. A product's are the sums, a, b and any exponents.

  /// A vector node without one is a copy, which may cast.
  const VectorOperation* operation = nullptr;
  Index extent = 0;  ///< The rows or columns that a vector node may be cut into strips of.
  int half = -1;     ///< The one vector core that does it, or -1 if they share it.

  bool adds = false;   ///< It adds to its result in GM or in L0C.
  int follows = -1;    ///< The product whose sums this one adds to, if nothing has used them since.
  bool holds = false;  ///< It leaves its sums in L0C, for the next product.

  bool skips_zeros = false;  ///< As in MultiplyOptions.

  int barrier = -1;  ///< Among the Dataflow's.

  // These are only for emitted code.
  Index most_extent = 0;
  std::uint64_t site = 0;         ///< The nodes that one place in the body makes have the same.
  const char* heading = nullptr;  ///< What it is a part of, if that has a name.

  /// The nodes of a passage have numbers in a row. Those that stay together are one piece of text.
  Index place = 0;

  /// Whether a node broadcasts depends on the shape, so that counts as a copy too.
  bool is_copy() const {
    return kind == Kind::vector && (operation == nullptr || operation == &broadcasting());
  }

  /// Whether it is a single row, which both vector cores may keep.
  bool is_one_line() const { return room_for(extent, most_extent) == 1; }
};

struct Barrier {
  Scope scope;
  std::optional<std::vector<GlobalArray>> arrays;
};

struct Dataflow {
  std::vector<Value> values;
  std::vector<Tile> pieces;
  std::vector<Operand> operands;
  std::vector<Node> nodes;
  std::vector<Barrier> barriers;
  std::vector<int> order;          ///< The nodes, in the order in which the program means them.
  std::vector<Index> first_nodes;  ///< Each item's.

  /// The names of some temporaries, by their values and first columns.
  std::map<std::pair<int, Index>, const char*> labels;
  const char* heading = nullptr;  ///< New nodes get this.
  bool is_binned = false;         ///< Whether it has been made ready for emitted code.

  std::span<const Operand> operands_of(const Node& node) const {
    return {operands.data() + node.operands.begin, static_cast<std::size_t>(node.operands.size)};
  }

  const Value& value_of(const Operand& operand) const { return nth(values, operand.value); }

  bool is_external(const Operand& operand) const {
    return operand.value >= 0 && value_of(operand).is_external();
  }

  Operand temporary(DType dtype, Index rows, Index columns) {
    values.push_back({dtype});
    return {static_cast<int>(values.size()) - 1, {0, rows}, {0, columns}};
  }

  /// Makes a value of the pieces that have been added since there were `first`.
  Operand external(Index first, DType dtype, Index columns) {
    const Range own{first, std::ssize(pieces) - first};
    Index rows = 0;
    for (Index i = own.begin; i < own.end(); ++i) rows += nth(pieces, i).rows();
    const Operand whole = temporary(dtype, rows, columns);
    values.back().pieces = own;
    return whole;
  }

  std::span<Operand> operands_to_change(const Node& node) {
    return {operands.data() + node.operands.begin, static_cast<std::size_t>(node.operands.size)};
  }

  int add(Node node, std::span<const Operand> own) {
    node.operands = {std::ssize(operands), std::ssize(own)};
    operands.insert(operands.end(), own.begin(), own.end());
    if (heading != nullptr) node.heading = heading;
    nodes.push_back(node);
    return order.emplace_back(static_cast<int>(nodes.size()) - 1);
  }

  /// Calls `function(tile in GM, rows)` for each piece of an external operand. The rows count from
  /// the operand's first.
  void for_each_piece(const Operand& operand, const auto& function) const {
    const Range all = value_of(operand).pieces;
    for (Index i = all.begin, top = 0; i < all.end() && top < operand.rows.end(); ++i) {
      const Tile& piece = nth(pieces, i);
      if (const Range rows = intersection(operand.rows, {top, piece.rows()}); rows.size > 0) {
        function(piece.slice({rows.begin - top, rows.size}, operand.columns),
                 Range{rows.begin - operand.rows.begin, rows.size});
      }
      top += piece.rows();
    }
  }
};

}  // namespace tilewright::aicore::detail
