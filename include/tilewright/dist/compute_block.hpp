#pragma once

#include "tilewright/dist/exchange.hpp"

namespace tilewright::dist::detail {

/// Rows of one group that follow one another in a compute block's operand.
struct Strip {
  Index group;
  Range rows;        ///< In the operand.
  Index in_product;  ///< The first of them in the whole product, of which the epilogue speaks.
  Index in_result;   ///< Likewise, in the array that gets them.
};

/// One cluster's product.
struct ClusterProduct {
  AnyArray a;
  bool is_new;                    ///< False if `a` is the last cluster's.
  std::span<const Strip> strips;  ///< In the order of their groups, and of `a`.
  /// The columns of `a` that are here since the last call. The results are due with the last of
  /// them.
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

  /// Call it first. `product` is all that it will compute, or has only its shape.
  virtual Status prepare(const AnyArray& x, const AnyArray& product, const Context& context) = 0;

  /// That it neither reads nor writes an array that the call writes meanwhile.
  virtual Status check_untouched(std::string_view name, const AnyArray& written) const = 0;

  /// The type that it takes as `a`.
  virtual DType operand() const = 0;

  /// Call it for each before any `run`. It gives the bytes of memory that this one needs.
  virtual Result<Index> plan(const ClusterProduct& product) = 0;
  virtual void run(const ClusterProduct& product, const Workers& workers, std::byte* memory) = 0;
  virtual CallFacts facts() const = 0;

 protected:
  ~ComputeBlock() = default;
};

/// The strips of a cluster at its site. They go to the stage if `staged`, and else to their place.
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

/// For a collective, which has no compute block.
inline CallFacts facts_of_copy(const AnyArray& x) {
  const InputSpan all = InputSpan::whole(x);
  const auto bytes =
      static_cast<double>(2 * all.rows.size * x.columns() * element_bytes(x.dtype()));
  return {
      "",   {all.rows.size, x.columns(), 0}, 1, name_of(x.dtype()), "none", "none", "clusters", 0,
      bytes};
}

}  // namespace tilewright::dist::detail
