#pragma once

#include "tilewright/dist/exchange.hpp"

namespace tilewright::dist::detail {

/// Rows of one group that follow one another in a compute block's operand.
struct Strip {
  Index group;
  Range rows;        ///< In the operand.
  Index in_product;  ///< The first row's index in the whole product, as the epilogue sees it.
  Index in_result;   ///< The first row's index in the result array.
};

/// One cluster's product.
struct ClusterProduct {
  AnyArray a;
  bool is_new;                    ///< False if `a` is the same as the previous cluster's.
  std::span<const Strip> strips;  ///< In the order of their groups, and of `a`.
  /// The columns of `a` that have arrived since the last call. The results must be written when the
  /// last columns arrive.
  Range depth;
  Range columns;
  AnyOutput result;
  bool is_whole;  ///< Whether the result is the whole product; if not, it has just these columns.
};

/// What a gather or a scatter computes. It knows nothing of ranks.
class ComputeBlock {
 public:
  virtual std::string_view name() const = 0;
  virtual bool is_grouped() const = 0;
  virtual Index groups() const = 0;

  /// Must be called first. `product` is the whole product, and may have a shape but no data.
  virtual Status prepare(const AnyArray& x, const AnyArray& product, const Context& context) = 0;

  /// Checks that the block neither reads nor writes `written`, which the call writes meanwhile.
  virtual Status check_untouched(std::string_view name, const AnyArray& written) const = 0;

  /// The type that it takes as `a`.
  virtual DType operand() const = 0;

  /// Returns the workspace bytes for one cluster. Call it for every cluster before any `run`.
  virtual Result<Index> plan(const ClusterProduct& product) = 0;
  virtual void run(const ClusterProduct& product, const Workers& workers, std::byte* memory) = 0;
  virtual CallFacts facts() const = 0;

 protected:
  ~ComputeBlock() = default;
};

/// Merges a cluster's runs into strips. With `staged`, results go to the staging buffer, and
/// otherwise to their final rows.
inline std::vector<Strip> strips_of(const Cluster& cluster, bool staged) {
  std::vector<Strip> strips;
  for (const Run& run : cluster.runs) {
    if (cluster.is_repeated(run)) continue;
    const Index target = staged ? cluster.in_stage(run).begin : run.rows.begin;
    Strip* const last = strips.empty() ? nullptr : &strips.back();
    if (last != nullptr && last->group == run.group &&
        last->in_product + last->rows.size == run.rows.begin &&
        last->in_result + last->rows.size == target) {
      last->rows.size += run.rows.size;
    } else {
      strips.push_back({run.group, {run.in_operand, run.rows.size}, run.rows.begin, target});
    }
  }
  return strips;
}

inline Index tallest_at_site(const Clusters& clusters, int site) {
  Index rows = 0;
  for (Index number = 0; number < clusters.count(); number += clusters.bands())
    rows = std::max(rows, clusters.at_site(number, site).rows);
  return rows;
}

/// Describes a plain collective, which has no compute block.
inline CallFacts facts_of_copy(const AnyArray& x) {
  const InputSpan all = InputSpan::whole(x);
  const auto bytes =
      static_cast<double>(2 * all.rows.size * x.columns() * element_bytes(x.dtype()));
  return {
      "",   {all.rows.size, x.columns(), 0}, 1, name_of(x.dtype()), "none", "none", "clusters", 0,
      bytes};
}

}  // namespace tilewright::dist::detail
