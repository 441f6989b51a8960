#pragma once

#include "cache.hpp"
#include "choices.hpp"
#include "tilewright/ops/attention.hpp"

// The arguments that attention and the decoder layer share.

namespace tilewright::python {

/// Attention's options, from a dict of its Python function's arguments.
class AttentionArguments {
 public:
  AttentionOptions options;
  ops::ScoreOptions scores;

  /// The options borrow from `call` and from `given`.
  AttentionArguments(Call& call, const nb::dict& given) : given_(given) {
    options = {.scale = optional_number(option("scale"), "scale"),
               .causal = flag_argument(option("causal"), "causal"),
               .align = align_of(option("causal_align")),
               .window = window_of(option("window")),
               .sinks = call.optional_array(option("sinks"), "sinks")};
    if (const nb::handle schedule = option("schedule"); given.contains("schedule"))
      options.choice = fused_choice(schedule, option("tile"), option("workers"));
    if (const nb::handle plan = option("plan"); !plan.is_none())
      options.plan = &nb::cast<const AttentionPlan&>(plan);
    scores = {optional_number(option("softcap"), "softcap"),
              call.optional_array(option("alibi_slopes"), "alibi_slopes")};
    if (const nb::handle mask = option("attn_mask"); !mask.is_none())
      scores.mask = call.array(mask, "attn_mask", Access::read, Kinds::any);
    if (const nb::handle mask = option("block_mask"); !mask.is_none()) {
      const auto [queries, keys] =
          pair_argument(option("block_size"), "block_size", "(queries, keys)");
      options.block_mask = {call.array(mask, "block_mask", Access::read, Kinds::any), queries,
                            keys};
    }
    if (const nb::handle indices = option("key_indices"); !indices.is_none()) {
      const Indices& read = call.indices(indices, "key_indices");
      std::vector<Index> shape;
      for (const nb::handle size : read.shape) shape.push_back(nb::cast<Index>(size));
      options.key_indices = {read.values.data(), ArrayLayout(shape)};
    }
  }

  /// Returns an option by name, or None if the Python function has no such argument.
  nb::handle option(const char* name) const {
    const nb::handle value = PyDict_GetItemString(given_.ptr(), name);
    return value.is_valid() ? value : Py_None;
  }

 private:
  static std::optional<attention::Align> align_of(nb::handle given) {
    if (given.is_none()) return std::nullopt;
    const std::string_view name = string_argument(given, "causal_align");
    if (name == "top_left") return attention::Align::top_left;
    if (name == "bottom_right") return attention::Align::bottom_right;
    raise(invalid_value("causal_align is '", name, "'; it must be top_left or bottom_right"));
  }

  static attention::Window window_of(nb::handle given) {
    if (given.is_none()) return {};
    const auto [left, right] = pair_argument(given, "window", "(left, right)");
    return {left, right};
  }

  const nb::dict& given_;
};

/// Converts a tuple of (block_table, seq_lens, query_start_loc).
inline attention::Paged pages_of(Call& call, const nb::tuple& tables) {
  return {call.index_matrix(tables[0], "block_table"), call.index_vector(tables[1], "seq_lens"),
          call.index_vector(tables[2], "query_start_loc")};
}

}  // namespace tilewright::python
