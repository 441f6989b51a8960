#include "tilewright/ops/route.hpp"

#include <numeric>

#include "row_work.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"
#include "tilewright/tile/vector_math.hpp"

namespace tilewright::ops {
namespace {

using tilewright::detail::nth;
using tilewright::detail::ScratchAllocator;

Status check(const AnyArray& logits, const Matrix<Index>& ids, const Matrix<f32>& weights,
             const RouteOptions& options) {
  TILEWRIGHT_TRY(detail::check_rows("logits", logits, 1, "[..., experts]"));
  const Index experts = logits.columns();
  TILEWRIGHT_TRY(tilewright::detail::check_expert_count("logits", experts));
  const auto& [scoring, renormalize, scale, bias, groups, wanted_groups, context] = options;
  const Index top_groups = wanted_groups.value_or(groups);
  if (groups < 1 || experts % groups != 0)
    return invalid_value("groups is ", groups, "; it must divide the ", experts, " experts");
  if (top_groups < 1 || top_groups > groups)
    return invalid_value("top_groups is ", top_groups, "; it must be from 1 to groups, ", groups);
  if (const Index most = experts / groups * top_groups; ids.columns() < 1 || ids.columns() > most)
    return invalid_value("top_k is ", ids.columns(), "; it must be from 1 to ", most,
                         ", the experts to choose from");
  if (ids.rows() != detail::rows_of(logits))
    return invalid_value("topk_ids has ", ids.rows(), " rows; it must have one for each of the ",
                         detail::rows_of(logits), " tokens");
  if (!std::isfinite(scale)) return invalid_value("scale is NaN or infinite; it must be finite");
  if (bias) TILEWRIGHT_TRY(tilewright::detail::check_vector("bias", *bias, experts));
  const AnyArray pairs = tilewright::detail::index_pairs(ids);
  TILEWRIGHT_TRY(
      tilewright::detail::check_array("topk_ids", pairs, tilewright::detail::Kinds::any));
  TILEWRIGHT_TRY(
      tilewright::detail::check_matrix("topk_weights", weights, ids.rows(), ids.columns()));
  TILEWRIGHT_TRY(tilewright::detail::check_output(
      "topk_ids", pairs, {{"logits", logits}, {"bias", bias}, {"topk_weights", weights}}));
  return tilewright::detail::check_output("topk_weights", weights,
                                          {{"logits", logits}, {"bias", bias}});
}

/// Puts the `count` best of `candidates` first, in order.
void choose(std::span<Index> candidates, Index count, std::span<const f32> merits) {
  std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end(),
                    [&](Index x, Index y) {
                      return std::pair(nth(merits, x), y) > std::pair(nth(merits, y), x);
                    });
}

struct RoutingTables {
  std::span<f32> scores;
  std::span<f32> merits;  ///< The values by which the experts are ranked.
  std::span<f32> bias;
  std::span<f32> group_merits;
  std::span<Index> groups;
  std::span<Index> candidates;

  RoutingTables(Index experts, const RouteOptions& options, ScratchAllocator& memory)
      : scores(memory.take_span<f32>(experts)),
        merits(memory.take_span<f32>(experts)),
        bias(memory.take_span<f32>(experts)),
        group_merits(memory.take_span<f32>(options.groups)),
        groups(memory.take_span<Index>(options.groups)),
        candidates(memory.take_span<Index>(experts / options.groups *
                                           options.top_groups.value_or(options.groups))) {}
};

/// Routes one token after another. Each thread has its own.
template <class Target>
class Router : RoutingTables {
 public:
  Router(Index experts, const RouteOptions& options, ScratchAllocator memory)
      : RoutingTables(experts, options, memory), options_(options) {
    if (options.bias) tile::InputRow(*options.bias, 0).read<Target>({0, experts}, bias.data());
  }

  void route(const tile::InputRow& logits, const Matrix<Index>& ids, const Matrix<f32>& weights) {
    score(logits);
    list_candidates();
    choose(candidates, ids.columns(), merits);
    f32 total = 0;
    for (Index i = 0; i < ids.columns(); ++i) total += nth(scores, ids(0, i) = nth(candidates, i));
    if (!options_.renormalize || total == 0) total = 1;
    for (Index i = 0; i < ids.columns(); ++i)
      write_element(weights.address(0, i), nth(scores, ids(0, i)) / total * options_.scale);
  }

 private:
  /// Computes the scores. Without a bias, experts are ranked by their logits, which do not
  /// saturate.
  void score(const tile::InputRow& logits) {
    logits.read<Target>({0, logits.size()}, merits.data());
    const auto row = [&](std::span<f32> values) {
      return row_major(values.data(), 1, logits.size());
    };
    if (options_.scoring == Scoring::sigmoid) {
      tile::generate<Target>(row(scores), [x = row(merits)](const auto& lanes) TILEWRIGHT_INLINE {
        return tile::sigmoid(lanes.read(x));
      });
    } else {
      tile::generate<Target>(
          row(scores), [x = row(merits), largest = std::ranges::max(merits)](const auto& lanes)
                           TILEWRIGHT_INLINE { return tile::exp(lanes.read(x) - largest); });
      const f32 total = std::accumulate(scores.begin(), scores.end(), 0.0F);
      for (f32& score : scores) score /= total;
    }
    for (std::size_t i = 0; i < merits.size(); ++i)
      merits[i] = ordered(options_.bias ? scores[i] + bias[i] : merits[i]);
  }

  /// Ranks NaN as +∞, so that sorting has a valid order.
  static f32 ordered(f32 merit) {
    if (std::isnan(merit)) return tile::detail::infinity;
    return merit;
  }

  void list_candidates() {
    const Index size = std::ssize(merits) / options_.groups;
    const Index top_groups = options_.top_groups.value_or(options_.groups);
    std::iota(groups.begin(), groups.end(), 0);
    if (top_groups < options_.groups) {
      for (auto first = merits.begin(); first != merits.end(); first += size) {
        const auto best = std::max_element(first, first + size);
        f32 second = size > 1 ? std::numeric_limits<f32>::lowest() : 0;
        for (auto other = first; other != first + size; ++other) {
          if (other != best) second = std::max(second, *other);
        }
        nth(group_merits, (first - merits.begin()) / size) =
            options_.bias ? ordered(*best + second) : *best;
      }
      choose(groups, top_groups, group_merits);
    }
    for (Index i = 0; i < top_groups * size; ++i)
      nth(candidates, i) = nth(groups, i / size) * size + i % size;
  }

  const RouteOptions& options_;
};

}  // namespace

Status route(const AnyArray& logits, const Matrix<Index>& topk_ids, const Matrix<f32>& topk_weights,
             const RouteOptions& options) {
  TILEWRIGHT_TRY(check(logits, topk_ids, topk_weights, options));
  constexpr Index bytes_as_slow_as_a_logit = 64;
  const Index experts = logits.columns();
  ScratchAllocator counted;
  static_cast<void>(RoutingTables(experts, options, counted));
  const auto arrays = [&] {
    return GraphArrays()
        .read(logits, options.bias)
        .write(Matrix<const Index>(topk_ids), AnyArray(topk_weights));
  };
  return detail::run_rows(options.context, arrays, topk_ids.rows(),
                          experts * bytes_as_slow_as_a_logit, counted.bytes(),
                          [=]<class Target>(Target, Range tokens, std::byte* scratch) {
                            Router<Target> router(experts, options, ScratchAllocator(scratch));
                            for (Index token = tokens.begin; token < tokens.end(); ++token)
                              router.route({logits, token}, topk_ids.slice_rows({token, 1}),
                                           topk_weights.slice_rows({token, 1}));
                          });
}

}  // namespace tilewright::ops
