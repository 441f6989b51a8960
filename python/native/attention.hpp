#pragma once

#include "cache.hpp"
#include "choices.hpp"
#include "tilewright/ops/attention.hpp"

// The arguments that attention, on a CPU or a chip, and the decoder layer share.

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

/// What every kind of attention takes beside its keys and values.
class AttentionCall {
 public:
  Call call;
  AnyArray query;

  AttentionCall(nb::handle given_query, const nb::dict& given)
      : query(call.array(given_query, "query")), like_(given_query), given_(call, given) {}

  const AttentionOptions& options() const { return given_.options; }

  /// Returns the query's shape, with `value_size` as its last size.
  ArrayLayout shape_with(Index value_size) const {
    return tilewright::detail::contiguous_layout(query.layout().rank(), [&](int axis) {
      return axis == 0 ? value_size : query.layout().extent(axis);
    });
  }

  /// Returns the shape of dense attention's result.
  ArrayLayout dense_shape(const AnyArray& keys, const AnyArray& values,
                          nb::handle enable_gqa) const {
    const ArrayLayout shape =
        unwrap(ops::attention_shape(query.layout(), keys.layout(), values.layout()));
    const Index key_heads = keys.layout().extent(2);
    if (!flag_argument(enable_gqa, "enable_gqa") && key_heads != 1 &&
        key_heads != shape.extent(2)) {
      raise(invalid_value("query has ", shape.extent(2), " heads and key has ", key_heads,
                          "; without enable_gqa, key must have as many, or 1"));
    }
    return shape;
  }

  /// Returns the output that `operate(out, options, scores)` writes, and the lse if it is wanted.
  template <class Operate>
  nb::object run(const ArrayLayout& shape, const Operate& operate) {
    Output output(like_, query.dtype(), shape, given_.option("out"), given_.option("out_dtype"));
    const auto fill = [&] {
      return std::move(output).fill(
          [&](const AnyOutput& out) { return operate(out, given_.options, given_.scores); });
    };
    if (!flag_argument(given_.option("return_lse"), "return_lse")) return fill();
    BorrowedArray lse = new_array(like_, rows_shape(shape), DType::f32);
    given_.options.lse = lse.view;
    const nb::object result = fill();
    return nb::make_tuple(result, as_result(like_, std::move(lse)));
  }

  static ArrayLayout rows_shape(const ArrayLayout& shape) {
    return tilewright::detail::contiguous_layout(std::max(shape.rank() - 1, 0),
                                                 [&](int axis) { return shape.extent(axis + 1); });
  }

 private:
  nb::handle like_;
  AttentionArguments given_;
};

/// Converts a tuple of (block_table, seq_lens, query_start_loc).
inline attention::Paged pages_of(Call& call, const nb::tuple& tables) {
  return {call.index_matrix(tables[0], "block_table"), call.index_vector(tables[1], "seq_lens"),
          call.index_vector(tables[2], "query_start_loc")};
}

}  // namespace tilewright::python
