#pragma once

#include "cases/case.hpp"
#include "tilewright/ops/feed_forward.hpp"

// What the cases are made of.

namespace tilewright::test {

using detail::nth;

template <class C, auto... Arguments>
std::unique_ptr<Case> make(Draws& draws, const Context& setting) {
  return std::make_unique<C>(draws, setting, Arguments...);
}

std::vector<Operator> product_cases();
std::vector<Operator> attention_cases();
std::vector<Operator> feed_forward_cases();
std::vector<Operator> recurrent_cases();
std::vector<Operator> row_cases();
std::vector<Operator> distributed_cases();

/// Bounds-checked.
inline Index at(const std::vector<Index>& list, Index number) {
  return list.at(static_cast<std::size_t>(number));
}

/// Fills `ends` with numbers that never fall, and often reach `total`.
void draw_ends(Draws& draws, std::span<Index> ends, Index total);

Choice draw_choice(Draws& draws, const Context& setting);

/// A tile's depth is a multiple of `granule`.
FusedChoice draw_fused_choice(Draws& draws, const Context& setting, Index granule);

/// A matrix's rows and its columns, each cut into axes of these extents.
AnyOutput shaped(const TestMatrix& matrix, std::initializer_list<Index> rows,
                 std::initializer_list<Index> columns);

/// [rows, heads, size]
inline AnyOutput by_heads(const TestMatrix& matrix, Index heads) {
  return shaped(matrix, {matrix.rows()}, {heads, matrix.columns() / heads});
}

/// A matrix of one row.
inline AnyOutput as_vector(const TestMatrix& row) { return shaped(row, {}, {row.columns()}); }

/// The left or right half of a matrix, for a call that has two outputs.
inline TestMatrix half_of(const TestMatrix& matrix, Index which) {
  return matrix.slice({0, matrix.rows()}, even_part(matrix.columns(), 2, which));
}

inline Row joined(Row left, const Row& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

/// [N, K] weights that are plain, packed or quantised.
class Layer {
 public:
  /// It borrows `plain`.
  Layer(const TestMatrix& plain, std::string_view format);
  Layer(Draws& draws, const TestMatrix& plain);

  ops::LinearWeights weights() const {
    return packed_ ? ops::LinearWeights(*packed_) : plain_->array();
  }
  Case::Use use() const { return packed_ ? Case::Use::unshared : Case::Use::apart; }

  /// x × weightsᵀ, where each of them may be `narrowed` by that share.
  Row of(Row x, double narrowed) const;

 private:
  const TestMatrix* plain_;
  std::optional<ops::Weights> packed_;
  std::optional<TestMatrix> quantized_values_;
};

/// A case that has Layers.
class LayerCase : public Case {
 protected:
  using Case::Case;

  const Layer& layer(Draws& draws, Index n, Index k, DType dtype) {
    const Layer& made = layers_.emplace_back(draws, input(draws.random(n, k, dtype)));
    inputs.back().use = made.use();
    return made;
  }

  Row through(const Layer& layer, const Row& x) const {
    return layer.of(x, narrowing(setting().resolved_fast_math()));
  }

  /// ReGLU.
  struct Expert {
    const Layer& gate;
    const Layer& up;
    const Layer& down;
  };

  Expert expert(Draws& draws, Index size, Index inner, Index output_size, DType dtype) {
    return {layer(draws, inner, size, dtype), layer(draws, inner, size, dtype),
            layer(draws, output_size, inner, dtype)};
  }

  /// With an x of bf16, the intermediate may be so too.
  Row through(const Expert& expert, const Row& x, DType x_type) const {
    const Row inner = rectified(through(expert.gate, x)) * through(expert.up, x);
    return through(expert.down, rounded(inner, narrowing(x_type == DType::bf16)));
  }

 private:
  std::deque<Layer> layers_;
};

}  // namespace tilewright::test
