#pragma once

#include <deque>
#include <memory>

#include "support/draws.hpp"
#include "support/reference.hpp"
#include "tilewright/runtime/context.hpp"

// Every ready operator behind one interface, so that a test is written once and holds for them all.

namespace tilewright::test {

/// One call on drawn types, sizes, strides and plans, and what it must give. A test may change the
/// inputs and indices: both the call and the reference read them afresh.
class Case {
 public:
  enum class Use : std::uint8_t {
    apart,       ///< The output may not overlap it.
    may_be_out,  ///< Or else it may be the output itself.
    unshared,    ///< The call reads a copy of it, or does not read it on this rank.
  };

  struct Input {
    TestMatrix values;
    Use use;
  };

  struct Indices {
    std::string name;  ///< As errors have it.
    std::vector<Index> values;
  };

  /// Of `setting`, the executor is left for `run`.
  explicit Case(const Context& setting) : setting_(setting) {}
  Case(const Case&) = delete;
  Case& operator=(const Case&) = delete;
  virtual ~Case() = default;

  /// A row of the first input affects only the output's row of that number, unless the operator
  /// `mixes_rows`.
  std::deque<Input> inputs;
  std::deque<Indices> indices;

  /// Poisoned, and for the right shape and a type that the call takes.
  TestMatrix output(Draws& draws) const { return draws.matrix(rows_, columns_, dtype_); }

  /// It allocates nothing of its own, unless the operator is distributed.
  Status run(const TestMatrix& out, Executor* executor = nullptr) const {
    Context context = setting_;
    context.executor = executor;
    return call(out, context);
  }

  /// It throws if an index is out of range.
  ::testing::AssertionResult gave(const TestMatrix& out) const {
    return matches_rows(out, [&](Index row) { return reference(row); });
  }

 protected:
  virtual Status call(const TestMatrix& out, const Context& context) const = 0;
  virtual Row reference(Index row) const = 0;

  const Context& setting() const { return setting_; }

  /// How far this target's bf16 unit may move an operand that is `handed_over` to it.
  double narrowing(bool handed_over) const;

  /// x × weightsᵀ, of which fast maths may round both.
  Row product(const Row& x, const TestMatrix& weights) const {
    const double narrowed = narrowing(setting_.resolved_fast_math());
    return times(rounded(rounded(x, narrowed), narrowed), weights);
  }

  const TestMatrix& input(const TestMatrix& values, Use use = Use::apart) {
    return inputs.emplace_back(Input{values, use}).values;
  }

  std::vector<Index>& index_list(const std::string& name, Index size) {
    return indices.emplace_back(Indices{name, std::vector<Index>(static_cast<std::size_t>(size))})
        .values;
  }

  void gives(Index rows, Index columns, DType dtype) {
    std::tie(rows_, columns_, dtype_) = std::tuple(rows, columns, dtype);
  }

 private:
  Context setting_;
  Index rows_ = 0;
  Index columns_ = 0;
  DType dtype_ = DType::f32;
};

struct Operator {
  std::string name;
  std::unique_ptr<Case> (*make)(Draws& draws, const Context& setting);
  bool mixes_rows = false;
  bool distributed = false;

  /// On that target, and perhaps in batch-invariant mode or with fast maths.
  std::unique_ptr<Case> draw(Draws& draws, std::optional<Isa> isa = std::nullopt) const {
    return make(draws, {nullptr, isa, draws.one_in(5), draws.one_in(4)});
  }
};

inline std::ostream& operator<<(std::ostream& stream, const Operator& subject) {
  return stream << subject.name;
}

const std::vector<Operator>& all_operators();

}  // namespace tilewright::test
