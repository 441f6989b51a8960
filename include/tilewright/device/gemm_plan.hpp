#pragma once

#include "tilewright/block/pipeline.hpp"
#include "tilewright/block/scratch.hpp"
#include "tilewright/device/context.hpp"
#include "tilewright/kernel/gemm_kernel.hpp"
#include "tilewright/runtime/buffer.hpp"

namespace tilewright {

struct GemmOptions {
  Context context{};

  /// An output block and K step, in place of those that the pipeline would choose. Its n and k must
  /// be multiples of 16.
  std::optional<GemmShape> block{};
};

/// How a GEMM will run. It does not refer to the operands, so it serves any operands of the same
/// shapes, types and contiguous axes, from any thread. The same inputs and plan give the same bits.
class GemmPlan {
 public:
  Isa isa() const { return isa_; }
  std::string_view pipeline() const { return blocking_.pipeline; }
  GemmShape block() const {
    return blocking_.transposed ? blocking_.block.transposed() : blocking_.block;
  }
  int workers() const { return blocking_.workers; }
  Index workspace_bytes() const { return workers() * scratch_.bytes(); }

 private:
  template <class A, class B, class D, class Parts>
  friend class Gemm;

  GemmPlan(Isa isa, const block::Workload& workload, const block::Blocking& blocking, DType operand)
      : isa_(isa),
        workload_(workload),
        blocking_(blocking),
        scratch_(loop_workload(), blocking, operand) {}

  block::Workload loop_workload() const {
    return blocking_.transposed ? workload_.transposed() : workload_;
  }

  Status check_serves(const block::Workload& work, std::span<std::byte> workspace) const {
    if (work != workload_) {
      const auto [m, n, k] = workload_.shape;
      return invalid_value(
          "the plan is for ", workload_.batches, " product(s) of ", m, "x", n, "x", k,
          "; the operands must have the shapes, types and contiguous axes, and the "
          "epilogue the kind, that it was made with");
    }
    if (workspace.data() == nullptr) return {};
    if (std::ssize(workspace) < workspace_bytes()) {
      return invalid_value("the workspace has ", workspace.size(), " bytes; it must have ",
                           workspace_bytes());
    }
    if (reinterpret_cast<std::uintptr_t>(workspace.data()) % cache_line_bytes != 0) {
      return invalid_value("the workspace is not aligned; it must begin at a multiple of ",
                           cache_line_bytes, " bytes");
    }
    return {};
  }

  Isa isa_;
  block::Workload workload_;
  block::Blocking blocking_;
  block::detail::ScratchLayout scratch_;
};

namespace detail {

/// Puts a caller's block, cut to the product's size, in place of the pipeline's.
inline Status force_block(GemmShape block, GemmShape shape, block::Blocking& blocking) {
  if (std::min({block.m, block.n, block.k}) < 1 || block.n % tile::panel_width != 0 ||
      block.k % tile::panel_width != 0) {
    return invalid_value("the block is ", block.m, "x", block.n, "x", block.k,
                         "; its sizes must be positive, and its n and k multiples of ",
                         tile::panel_width);
  }
  const auto cut = [](Index size, Index extent) {
    return std::min(size, std::max<Index>(extent, 1));
  };
  block = {cut(block.m, shape.m), cut(block.n, shape.n), cut(block.k, shape.k)};
  blocking.block = blocking.transposed ? block.transposed() : block;
  return {};
}

}  // namespace detail
}  // namespace tilewright
