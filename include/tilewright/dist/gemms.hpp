#pragma once

// Products that are fused with a transfer. In both, B is the type of the weights, or Quantized, or
// void for any; and `with<Part>` takes a Gemm's pipeline policies, targets and copies. If the ranks
// do not agree or one refuses, `out` has not been written.

#include "tilewright/dist/cluster_gemm.hpp"
#include "tilewright/dist/gather.hpp"
#include "tilewright/dist/scatter.hpp"

namespace tilewright::dist {

/// out = epilogue(rows × wᵀ), of the rows that P brings this rank from every rank's x.
template <class P, class B = void, class Parts = tilewright::detail::Composition<>>
class GatherGemm {
  static_assert(
      Pattern<P> && !std::derived_from<P, ReduceScatter>,
      "GatherGemm takes a pattern with a name and rows(census, way), which is no reduction.");
  using Compute = detail::ClusterGemm<B, Parts>;

 public:
  template <class Part>
  using with = GatherGemm<P, B, typename Parts::template With<std::remove_cvref_t<Part>>::Type>;

  GatherGemm() = default;
  explicit GatherGemm(const Settings& settings, const P& pattern = {})
      : settings_(settings), pattern_(pattern) {}

  /// `x` is [rows, ..., K], and the ranks may differ in its rows.
  template <Epilogue E = epilogue::Accumulator<0>>
  Status run(comm::Team& team, const AnyArray& x, const Weights& weights, const Destination& out,
             const E& epilogue = {}) const {
    return comm::detail::call(team, [&](comm::detail::Collective& call) {
      const typename Compute::Erased erased(epilogue);
      Compute compute(weights, erased, settings_);
      detail::Exchange exchange(call, settings_.transfer, settings_.gemm.context);
      return detail::Gather<typename Parts::TargetList>(exchange, detail::AnyPattern(pattern_), x,
                                                        &compute)
          .run(out);
    });
  }

 private:
  Settings settings_;
  P pattern_;
};

/// out = after(the rows of every rank's before(x × wᵀ) that P brings home). ReduceScatter and
/// AllReduce add the ranks' rows up, in f32 and in the order of the ranks. Another pattern must
/// bring each row of `out` once.
template <class P, class B = void, class Parts = tilewright::detail::Composition<>>
class GemmScatter {
  static_assert(Pattern<P> && !std::same_as<P, AllGather>,
                "GemmScatter takes ReduceScatter, AllReduce, or a pattern other than AllGather.");
  using Compute = detail::ClusterGemm<B, Parts>;
  using Identity = epilogue::Accumulator<0>;

 public:
  template <class Part>
  using with = GemmScatter<P, B, typename Parts::template With<std::remove_cvref_t<Part>>::Type>;

  GemmScatter() = default;
  explicit GemmScatter(const Settings& settings, const P& pattern = {})
      : settings_(settings), pattern_(pattern) {}

  /// The arrays of `after` broadcast to `out`, and those of `before` to this rank's whole product.
  template <Epilogue After = Identity, Epilogue Before = Identity>
  Status run(comm::Team& team, const AnyArray& x, const Weights& weights, const AnyOutput& out,
             const After& after = {}, const Before& before = {},
             const std::optional<Normalized>& normalized = std::nullopt) const {
    return comm::detail::call(team, [&](comm::detail::Collective& call) {
      using Erased = typename Compute::Erased;
      const Erased erased(before);
      Compute compute(weights, erased, settings_);
      detail::Exchange exchange(call, settings_.transfer, settings_.gemm.context);
      return detail::Scatter<typename Parts::TargetList>(
                 exchange, {detail::AnyPattern(pattern_), detail::combine_of<P>, x, &compute, out,
                            Erased(after), normalized})
          .run();
    });
  }

 private:
  Settings settings_;
  P pattern_;
};

}  // namespace tilewright::dist
