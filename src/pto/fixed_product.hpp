#pragma once

#include "code.hpp"
#include "tilewright/ops/aicore_emit.hpp"

namespace tilewright::ops::aicore::detail {

/// A product of which everything is decided but its sizes. It borrows nothing.
struct FixedProduct {
  using Sizes = tilewright::aicore::Sizes;

  /// One of the epilogue's arrays.
  struct Array {
    std::string name;
    DType dtype;
    bool is_written;
    std::array<bool, 3> varies;  ///< Along the batch, the rows and the columns.

    ArrayLayout layout(const Sizes& sizes) const {
      return ArrayLayout(std::array{varies[0] ? sizes.batches : 1, varies[1] ? sizes.shape.m : 1,
                                    varies[2] ? sizes.shape.n : 1});
    }
  };

  Problem problem;
  Settings settings;  ///< Without the epilogue, which the next two hold.
  std::vector<epilogue::Program::Step> steps{};
  std::vector<Array> arrays{};
  Run choices{};

  /// Builds the epilogue for other sizes. `data` has the memory of each array, or is empty.
  epilogue::Program epilogue_for(const Sizes& sizes, std::span<void* const> data = {}) const;
};

std::string_view function_name(const epilogue::Program::Step& call);

}  // namespace tilewright::ops::aicore::detail
