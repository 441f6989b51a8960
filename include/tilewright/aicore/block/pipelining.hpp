#pragma once

#include "tilewright/aicore/block/dependencies.hpp"

namespace tilewright::aicore::detail {

/// Nodes that are recorded together: one product, one barrier, or a run of vector nodes that is
/// done a strip at a time.
using Stage = std::vector<int>;

/// Orders a Dataflow's nodes so that the cube core and the vector cores work at the same time.
///
/// Each pipe runs in order, so a product that waits for the vector cores would hold up all later
/// ones. A node that needs the other side's result is therefore put off by `lag` products, and the
/// nodes of later tiles fill the gap. This is software pipelining, without knowing the loops.
class Pipeliner {
  using Kind = Node::Kind;

 public:
  /// Sums of up to `block` can stay in L0C between products.
  Pipeliner(Dataflow& flow, Index lag, GemmShape block)
      : flow_(flow), dependencies_(flow), lag_(lag), block_(block), times_(flow.nodes.size()) {}

  std::vector<Stage> stages() && {
    set_times();
    delay_loads();
    std::vector<int> order = flow_.order;
    std::ranges::stable_sort(order, {}, [&](int node) { return nth(times_, node); });
    chain_products(order);
    store_from_cube();
    stage_of_.assign(flow_.nodes.size(), closed);
    for (const int node : order) {
      if (nth(times_, node) >= 0) add_to_stage(node);
    }
    close_stage();
    return std::move(stages_);
  }

 private:
  static constexpr Index closed = -1;

  Node& node(int number) const { return nth(flow_.nodes, number); }
  bool is(int number, Kind kind) const { return node(number).kind == kind; }

  /// A node's time counts products. No node runs further ahead of the latest than three crossings
  /// need, which bounds the memory in use.
  void set_times() {
    Index now = 0;
    Index latest = 0;
    for (const int number : flow_.order) {
      if (is(number, Kind::barrier)) now = latest;
      Index time = now;
      for (const auto [earlier, is_shifted] : dependencies_.of(number))
        time = std::max(time, nth(times_, earlier) + (is(earlier, node(number).kind) ? 0 : lag_));
      nth(times_, number) = time;
      latest = std::max(latest, time);
      now = std::max(now + (is(number, Kind::product) ? 1 : 0), latest - 3 * lag_);
    }
  }

  /// Puts off what needs no product, such as the load of a residual, until its first use.
  void delay_loads() {
    std::vector<std::uint8_t> is_free(flow_.nodes.size());
    for (const int number : flow_.order) {
      nth(is_free, number) = is(number, Kind::vector) &&
                             std::ranges::all_of(dependencies_.of(number), [&](const auto& edge) {
                               return nth(is_free, edge.node) != 0;
                             });
    }
    constexpr Index never = std::numeric_limits<Index>::max();
    std::vector<Index> first_use(flow_.nodes.size(), never);
    Index next_barrier = never;
    // NOLINTNEXTLINE(modernize-loop-convert): clang 14 cannot compile a reverse view.
    for (auto number = flow_.order.rbegin(); number != flow_.order.rend(); ++number) {
      Index& time = nth(times_, *number);
      if (is(*number, Kind::barrier)) next_barrier = time;
      if (nth(is_free, *number) != 0 && nth(first_use, *number) != never)
        time = std::min(nth(first_use, *number), next_barrier);
      for (const auto [earlier, is_shifted] : dependencies_.of(*number)) {
        Index& use = nth(first_use, earlier);
        use = std::min(use, time - (is(earlier, node(*number).kind) ? 0 : lag_));
      }
    }
  }

  const Operand& result_of(int number) const { return flow_.operands_of(node(number)).front(); }

  /// Leaves sums in L0C if the next product adds to them.
  void chain_products(std::span<const int> order) {
    for (int last = -1; const int number : order) {
      if (!is(number, Kind::product)) continue;
      const Operand& sums = result_of(number);
      Node& own = node(number);
      if (last >= 0 && own.follows == last && sums.height() <= block_.m &&
          sums.width() <= block_.n) {
        node(last).holds = true;
        own.adds = node(last).adds;
      } else {
        own.follows = -1;
      }
      last = number;
    }
  }

  /// Has FIX write sums straight to the caller's array, if they are only stored there.
  void store_from_cube() {
    std::vector<int> uses(flow_.values.size());
    for (const Node& own : flow_.nodes) {
      for (const Operand& operand : flow_.operands_of(own).subspan(own.holds ? 1 : 0)) {
        if (operand.value >= 0) ++nth(uses, operand.value);
      }
    }
    for (std::size_t i = 1; i < flow_.order.size(); ++i) {
      const int product = flow_.order[i - 1];
      const int store = flow_.order[i];
      if (!is(product, Kind::product) || !is(store, Kind::vector)) continue;
      const Operand& sums = result_of(product);
      if (node(product).adds || node(store).operation != nullptr || node(store).adds ||
          !flow_.is_external(result_of(store)) || nth(uses, sums.value) != 2 ||
          !flow_.operands_of(node(store))[1].is_same(sums) || dependencies_.of(store).size() != 1)
        continue;
      nth(flow_.operands, node(product).operands.begin) = result_of(store);
      nth(times_, store) = -1;
    }
  }

  void add_to_stage(int number) {
    const auto edges = dependencies_.of(number);
    const auto is_open = [&](const auto& edge) { return nth(stage_of_, edge.node) != closed; };
    const bool needs_open = std::ranges::any_of(edges, is_open);
    const Node& own = node(number);
    if (own.kind == Kind::vector && !open_.empty()) {
      // Work on a new product would make the open stage's first strips wait for it.
      const bool is_new = !needs_open && std::ranges::any_of(edges, [&](const auto& edge) {
        return is(edge.node, Kind::product);
      });
      const bool is_shifted = std::ranges::any_of(
          edges, [&](const auto& edge) { return edge.is_shifted && is_open(edge); });
      if (!(is_new && has_product_) && !is_shifted && can_join(own)) return join(number);
    }
    // A product or a single row that does not need the open stage goes before it.
    const bool may_pass = own.kind == Kind::product || (own.is_one_line() && !open_.empty());
    if (needs_open || !may_pass) close_stage();
    if (own.kind == Kind::vector && open_.empty()) return join(number);
    stages_.push_back({number});
  }

  /// Strips of rows are independent only if every node sees a value's rows in the same strips.
  bool can_join(const Node& own) const {
    constexpr std::size_t longest = 64;
    const Node& first = node(open_.front());
    const bool is_within_passage = flow_.is_binned && own.place == node(open_.back()).place + 1;
    if (own.extent != first.extent || own.is_one_line() != first.is_one_line() ||
        own.half != first.half || (open_.size() >= longest && !is_within_passage))
      return false;
    return std::ranges::all_of(flow_.operands_of(own), [&](const Operand& operand) {
      return operand.cut != Cut::columns && std::ranges::none_of(seen_, [&](const Operand& other) {
               const bool differs = other.cut != operand.cut || other.rows != operand.rows ||
                                    (operand.cut == Cut::none && other.columns != operand.columns);
               return other.cut == Cut::columns ||
                      (other.value == operand.value && (other.writes || operand.writes) && differs);
             });
    });
  }

  void join(int number) {
    open_.push_back(number);
    nth(stage_of_, number) = 0;
    for (const Operand& operand : flow_.operands_of(node(number))) {
      if (operand.value >= 0) seen_.push_back(operand);
    }
    for (const auto& edge : dependencies_.of(number)) has_product_ |= is(edge.node, Kind::product);
  }

  void close_stage() {
    for (const int number : open_) nth(stage_of_, number) = closed;
    if (!open_.empty()) stages_.push_back(std::exchange(open_, {}));
    seen_.clear();
    has_product_ = false;
  }

  Dataflow& flow_;
  Dependencies dependencies_;
  Index lag_;
  GemmShape block_;
  std::vector<Index> times_;  // A node that has been removed has -1.
  std::vector<Index> stage_of_;
  std::vector<Stage> stages_;

  Stage open_;
  std::vector<Operand> seen_;  // The open stage's operands.
  bool has_product_ = false;   // Whether it reads a product.
};

}  // namespace tilewright::aicore::detail
