#pragma once

#include <vector>

#include "tilewright/ops/matmul.hpp"

namespace tilewright::ops::detail {

/// Random operands of one kind, on which to time choices.
class Trial {
 public:
  static Result<Trial> of(const ProductKind& kind, const Context& context);

  Status run(const Choice& choice);

 private:
  explicit Trial(const Context& context) : context_(context) {}

  Result<AnyOutput> new_matrix(Index rows, Index columns, DType dtype);

  Context context_;
  std::vector<Buffer> memory_;
  AnyArray a_;
  AnyOutput out_;
  std::vector<AnyArray> plain_;  // Each is [N, K].
  std::vector<Weights> packed_;
  std::size_t calls_ = 0;
};

}  // namespace tilewright::ops::detail
