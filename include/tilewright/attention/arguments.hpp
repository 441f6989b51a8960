#pragma once

#include "tilewright/attention/call.hpp"
#include "tilewright/attention/layouts.hpp"
#include "tilewright/device/fused_choice.hpp"

namespace tilewright {

class AttentionPlan;

/// The options of one call of attention. Their arrays are borrowed.
struct AttentionOptions {
  std::optional<f32> scale{};  ///< By default, 1 / √(head size).

  /// Whether a query sees no key after its position.
  bool causal = false;

  /// By default top_left for Dense, and bottom_right where the tokens come first.
  std::optional<attention::Align> align{};

  attention::Window window{};

  /// One score for each head, which takes weight in the softmax but has no value.
  std::optional<AnyArray> sinks{};

  /// Gets the logarithm of each row's sum of e^score, with its sink. It is f32, and has the
  /// output's shape without the last axis.
  std::optional<AnyOutput> lse{};

  Context context{};
  FusedChoice choice{};

  /// A borrowed plan. If it is given, `choice` must leave everything open.
  const AttentionPlan* plan = nullptr;

  /// Borrowed. It is used if there is no plan, and `choice` leaves everything open. For a ready
  /// operator, null means the process's.
  const Tuning* tuning = nullptr;

  /// At most one of these, for the Dense layout. A query then sees only keys that it keeps, and the
  /// others cost nothing.
  std::optional<attention::BlockMask> block_mask{};
  std::optional<attention::KeyIndices> key_indices{};
};

namespace detail {

/// One call's arrays, as the caller has them.
struct AttentionArguments {
  AnyArray query;
  ScaledArray key;
  ScaledArray value;
  AnyOutput out;
  const AttentionOptions& options;
  bool tokens_first;

  Status check() const {
    TILEWRIGHT_TRY(check_array("query", query));
    TILEWRIGHT_TRY(check_scaled("key", key));
    TILEWRIGHT_TRY(check_scaled("value", value));
    TILEWRIGHT_TRY(check_array("out", out));
    if (value.values.dtype() != key.values.dtype()) {
      return invalid_type("value is ", name_of(value.values.dtype()), "; it must be ",
                          name_of(key.values.dtype()), " as key is");
    }
    TILEWRIGHT_TRY(check_shapes());
    TILEWRIGHT_TRY(check_options());
    TILEWRIGHT_TRY(check_selection());
    TILEWRIGHT_TRY(check_written("out", out));
    if (!options.lse) return {};
    TILEWRIGHT_TRY(check_disjoint("lse", *options.lse, "out", out));
    return check_written("lse", *options.lse);
  }

  /// Converts the arrays to the kernel's form, with heads before tokens. `check()` must have
  /// passed.
  attention::detail::Call call(std::span<const attention::Sequence> sequences) const {
    const auto turned = [&](const auto& array) { return tokens_first ? swap_heads(array) : array; };
    const auto turned_scaled = [&](const ScaledArray& array) {
      return ScaledArray(turned(array.values),
                         array.scales ? std::optional(turned(*array.scales)) : std::nullopt);
    };
    const auto size = static_cast<f32>(std::max<Index>(query.columns(), 1));
    const auto& lse = options.lse;
    const auto& sinks = options.sinks;
    using attention::Align;
    return {
        turned(query),
        turned_scaled(key),
        turned_scaled(value),
        options.scale.value_or(1 / std::sqrt(size)),
        turned(out),
        lse ? std::optional(turned(lse->with_layout(lse->layout().with_axis(0)))) : std::nullopt,
        sinks ? std::optional(sinks->with_layout(sinks->layout().with_axis(0).with_axis(0)))
              : std::nullopt,
        options.align.value_or(tokens_first ? Align::bottom_right : Align::top_left),
        {options.window.left, options.causal ? 0 : options.window.right},
        sequences,
        selection()};
  }

  /// Checks the indices among the options, which a graph must do again in each replay.
  Status check_indices() const {
    return options.key_indices ? selection()->check_indices(key.values.rows()) : Status();
  }

  std::optional<attention::detail::Selection> selection() const {
    using attention::detail::Selection;
    if (options.block_mask) return Selection(*options.block_mask);
    return options.key_indices ? std::optional(Selection(*options.key_indices)) : std::nullopt;
  }

 private:
  Status check_selection() const {
    const std::optional<attention::detail::Selection> own = selection();
    if (!own) return {};
    if (options.block_mask && options.key_indices)
      return invalid_value("both block_mask and key_indices are given; a call takes one of them");
    if (tokens_first || options.plan != nullptr || options.choice.tile)
      return invalid_value(
          "block_mask and key_indices are for dense arrays, with no plan and no tile");
    if (options.block_mask && options.block_mask->kept.dtype() != DType::u8)
      return invalid_type("block_mask is ", name_of(options.block_mask->kept.dtype()),
                          "; it must be boolean");
    TILEWRIGHT_TRY(own->check(out.layout(), key.values.layout()));
    const std::string_view name = options.block_mask ? "block_mask" : "key_indices";
    TILEWRIGHT_TRY(check_disjoint("out", out, name, own->memory()));
    return options.lse ? check_disjoint("lse", *options.lse, name, own->memory()) : Status();
  }

  Index heads(const AnyArray& array) const { return array.layout().extent(tokens_first ? 1 : 2); }
  Index tokens(const AnyArray& array) const { return array.layout().extent(tokens_first ? 2 : 1); }

  Status check_shapes() const {
    const AnyArray& keys = key.values;
    const auto refuse = [](std::string_view name, const AnyArray& array,
                           std::string_view other_name, const AnyArray& other,
                           const auto&... rule) {
      return invalid_value(name, " has shape ", array.layout().shape_text(), " and ", other_name,
                           " has shape ", other.layout().shape_text(), "; ", rule...);
    };
    if (std::min(query.layout().rank(), keys.layout().rank()) < 2 ||
        keys.columns() != query.columns())
      return refuse("query", query, "key", keys, "they must be matrices with the same last size");
    if (!same_shape(keys.layout().without_axis(0), value.values.layout().without_axis(0)))
      return refuse("key", keys, "value", value.values, "only their last sizes may differ");
    if (heads(keys) == 0 ? heads(query) != 0 : heads(query) % heads(keys) != 0) {
      return refuse("query", query, "key", keys, "key's ", heads(keys),
                    " heads must divide query's ", heads(query));
    }
    if (heads(out) != heads(query) || tokens(out) != tokens(query) ||
        out.columns() != value.values.columns()) {
      return refuse("out", out, "query", query,
                    "it must have query's tokens and heads, and value's size, ",
                    value.values.columns());
    }
    return {};
  }

  Status check_options() const {
    if (std::min(options.window.left, options.window.right) < -1) {
      return invalid_value("window is (", options.window.left, ", ", options.window.right,
                           "); each side must be at least 0, or -1 for no bound");
    }
    if (options.scale && !std::isfinite(*options.scale))
      return invalid_value("scale is NaN or infinite; it must be finite");
    if (options.sinks) TILEWRIGHT_TRY(check_vector("sinks", *options.sinks, heads(query)));
    if (!options.lse) return {};
    TILEWRIGHT_TRY(check_shaped("lse", *options.lse, out.layout().without_axis(0)));
    if (options.lse->dtype() == DType::f32) return {};
    return invalid_type("lse is ", name_of(options.lse->dtype()), "; it must be f32");
  }

  Status check_written(std::string_view name, const AnyArray& written) const {
    return check_output(name, written,
                        {{"query", query},
                         {"key", key.values},
                         {"value", value.values},
                         {"key's scales", key.scales},
                         {"value's scales", value.scales},
                         {"sinks", options.sinks}});
  }
};

}  // namespace detail
}  // namespace tilewright
