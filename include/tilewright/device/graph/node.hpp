#pragma once

#include <vector>

#include "tilewright/core/checks.hpp"
#include "tilewright/epilogue/epilogue.hpp"
#include "tilewright/kernel/launch_memory.hpp"

// What an operator gives to a graph.

namespace tilewright {

/// The arrays that a recorded call reads and writes. They decide which calls must wait for which.
/// Packed weights never change, and are left out.
class GraphArrays {
 public:
  /// Stands for a call that may read and write anything.
  static GraphArrays unknown() { return GraphArrays().add_unknown(); }

  GraphArrays& add_unknown() {
    is_unknown_ = true;
    return *this;
  }

  /// Each takes any number of arrays, optional arrays, and spans or matrices of indices.
  GraphArrays& read(const auto&... arrays) {
    (add(reads_, arrays), ...);
    return *this;
  }
  GraphArrays& write(const auto&... arrays) {
    (add(writes_, arrays), ...);
    return *this;
  }

  GraphArrays& use(const epilogue::Operand& operand) {
    return operand.written ? write(operand.array) : read(operand.array);
  }
  GraphArrays& use_operands_of(const auto& epilogue) {
    epilogue.for_each_operand([&](const epilogue::Operand& operand) { use(operand); });
    return *this;
  }

  /// Whether this call is known to write anything that `other` reads.
  bool feeds(const GraphArrays& other) const { return overlap(writes_, other.reads_); }

  /// Whether the order of the two calls matters.
  bool conflicts(const GraphArrays& other) const {
    return is_unknown_ || other.is_unknown_ || feeds(other) || other.feeds(*this) ||
           overlap(writes_, other.writes_);
  }

  bool has_reads() const { return !reads_.empty(); }
  bool is_unknown() const { return is_unknown_; }

  /// Returns the arrays of a call that writes whatever this one reads.
  GraphArrays as_written() const {
    GraphArrays arrays;
    arrays.writes_ = reads_;
    return arrays;
  }

  friend bool same_reads(const GraphArrays& one, const GraphArrays& other) {
    return std::ranges::equal(one.reads_, other.reads_, [](const AnyArray& x, const AnyArray& y) {
      return detail::same_elements(x, y) && detail::same_shape(x.layout(), y.layout());
    });
  }

 private:
  using List = std::vector<AnyArray>;

  static void add(List& list, const AnyArray& array) { list.push_back(array); }
  static void add(List& list, const Matrix<const Index>& indices) {
    add(list, detail::index_pairs(indices));
  }
  static void add(List& list, std::span<const Index> indices) {
    add(list, Matrix<const Index>(row_major(indices.data(), 1, std::ssize(indices))));
  }
  template <class T>
  static void add(List& list, const std::optional<T>& array) {
    if (array) add(list, *array);
  }

  static bool overlap(const List& first, const List& second) {
    return std::ranges::any_of(first, [&](const AnyArray& one) {
      return std::ranges::any_of(
          second, [&](const AnyArray& other) { return detail::may_overlap(one, other); });
    });
  }

  List reads_;
  List writes_;
  bool is_unknown_ = false;
};

namespace detail {

/// The weights that one task reads.
struct Footprint {
  double bytes = 0;
  std::span<const std::byte> first{};  ///< The packed weights that it begins with, if it knows.

  void add(double more, std::span<const std::byte> weights) {
    bytes += more;
    if (first.empty()) first = weights;
  }
};

/// The tasks and memory of a node.
struct NodeNeeds {
  /// The tasks of each stage. A stage begins when those before it have ended, and may have none.
  std::array<int, 3> tasks{};

  Index counter_bytes = 0;
  Index shared_bytes = 0;  ///< It lasts from the node's first stage to its last.
  Index own_bytes = 0;     ///< It lasts for one task.

  /// Whether the bytes may change in one of the graph's checks.
  bool varies = false;

  static NodeNeeds of(const kernel::detail::LaunchMemory& memory) {
    return {
        {memory.workers()}, memory.counter_bytes(), memory.shared_bytes(), memory.worker_bytes()};
  }

  bool fits_in(const NodeNeeds& room) const {
    return counter_bytes <= room.counter_bytes && shared_bytes <= room.shared_bytes &&
           own_bytes <= room.own_bytes;
  }
};

/// One call in a graph, checked and planned.
class GraphNode {
 public:
  virtual NodeNeeds needs() const = 0;
  virtual Footprint footprint(int /*stage*/, int /*task*/) const { return {}; }

  /// Runs one task, without waiting for any other. It reports an error by throwing a Refusal.
  virtual void run(int stage, int task, const TaskMemory& memory, Tracer tracer) = 0;

 protected:
  ~GraphNode() = default;
};

}  // namespace detail
}  // namespace tilewright
