// Flash attention. llama.cpp says with a mask what each query sees, and the operator skips the keys
// that the mask hides. In a cache that its sequences share, it also lists each sequence's rows.

#include "tilewright/ops/attention.hpp"

#include "matchers.hpp"
#include "tilewright/ops/rows.hpp"

namespace tilewright::ggml {
namespace {

/// The sources of a FLASH_ATTN_EXT node.
struct AttentionNodes {
  Node query;
  Node key;
  Node value;
  Node mask;
  Node sinks;
  Node key_rows;

  explicit AttentionNodes(Node node)
      : query(node->src[0]),
        key(node->src[1]),
        value(node->src[2]),
        mask(node->src[3]),
        sinks(node->src[4]),
        key_rows(node->src[5]) {}

  Index sequences() const { return query->ne[3]; }
  Index keys() const { return key_rows != nullptr ? key_rows->ne[0] : key->ne[1]; }
  bool reads_in_place() const {
    return key->type == value->type && is_floats(key) && is_floats(value);
  }
};

AnyOutput with_tokens_and_heads_swapped(const AnyOutput& array) {
  ArrayLayout layout = array.layout();
  layout.set(1, array.layout().extent(2), array.layout().stride(2));
  layout.set(2, array.layout().extent(1), array.layout().stride(1));
  return array.with_layout(layout);
}

/// Lists of rows as a block table, in which a block is one row. Layers share it, and so one plan.
struct RowTable {
  Node key_rows;
  Index tokens;  ///< Of each sequence.
  std::vector<Index> blocks =
      std::vector<Index>(static_cast<std::size_t>(ggml_nelements(key_rows)));
  std::vector<Index> lengths{};
  std::vector<Index> starts{};

  /// A negative row is padding, which the mask hides.
  void update() {
    const Index width = key_rows->ne[0];
    const auto* const rows = static_cast<const i32*>(key_rows->data);
    std::transform(rows, rows + blocks.size(), blocks.begin(),
                   [](i32 row) { return std::max(row, 0); });
    lengths.resize(static_cast<std::size_t>(key_rows->ne[1]));
    starts.resize(lengths.size() + 1);
    for (Index i = 0; Index & length : lengths) {
      for (length = width; length > 0 && rows[i * width + length - 1] < 0;) --length;
      ++i;
      starts.data()[i] = i * tokens;
    }
  }

  attention::Paged sequences() const {
    return {row_major(blocks.data(), key_rows->ne[1], key_rows->ne[0]), lengths, starts};
  }
};

const RowTable& row_table(const AttentionNodes& nodes, Recorder& recorder) {
  const Index tokens = nodes.query->ne[1];
  auto* table = recorder.find<RowTable>(
      [&](const RowTable& own) { return own.key_rows == nodes.key_rows && own.tokens == tokens; });
  if (table != nullptr) return *table;
  table = &recorder.keep(RowTable{nodes.key_rows, tokens});
  recorder.before_each_replay([table] { table->update(); });
  return *table;
}

/// The memory in which layers take turns to hold their decoded keys, or their values.
struct DecodedRows {
  bool is_values;
  std::shared_ptr<Buffer> memory;
};

/// Returns each sequence's keys or values as f32, in [sequences, heads, keys, size].
Result<AnyArray> decoded(const AttentionNodes& nodes, bool is_values, Recorder& recorder) {
  const Node stored = is_values ? nodes.value : nodes.key;
  const Index size = stored->ne[0];
  const Index heads = stored->ne[2];
  const Index keys = nodes.keys();
  const Index bytes = nodes.sequences() * heads * keys * size * bytes_of<f32>;
  auto* room = recorder.find<DecodedRows>([&](const DecodedRows& own) {
    return own.is_values == is_values && own.memory->size() >= bytes;
  });
  if (room == nullptr) {
    Result<Buffer> memory = Buffer::allocate(bytes, "a layer's decoded cache");
    TILEWRIGHT_TRY(memory.status());
    room = &recorder.keep(DecodedRows{is_values, std::make_shared<Buffer>(std::move(*memory))});
  }
  const Array<f32> out =
      array(reinterpret_cast<f32*>(room->memory->data()), {nodes.sequences(), heads, keys, size});
  const ggml_to_float_t to_float = ggml_get_type_traits(stored->type)->to_float;
  const auto decode = [=, listed = nodes.key_rows](Range items) {
    const auto bytes_along = [&](int axis, Index count) {
      return count * static_cast<Index>(stored->nb[axis]);
    };
    for (Index item = items.begin; item < items.end(); ++item) {
      const Index offset =
          listed != nullptr
              ? bytes_along(1, std::max(static_cast<const i32*>(listed->data)[item], 0))
              : bytes_along(1, item % keys) + bytes_along(3, item / keys);
      for (Index head = 0; head < heads; ++head) {
        to_float(static_cast<const std::byte*>(stored->data) + offset + bytes_along(2, head),
                 out.data() + ((item / keys * heads + head) * keys + item % keys) * size, size);
      }
    }
  };
  TILEWRIGHT_TRY(ops::for_each_range({GraphArrays().read(memory_of(stored)).write(out),
                                      nodes.sequences() * keys, heads * size * bytes_of<f32>},
                                     decode, recorder.context()));
  return AnyArray(out);
}

Status record_attention(Node node, Recorder& recorder) {
  const AttentionNodes nodes(node);
  AttentionOptions options{.scale = parameter<f32>(node, 0), .context = recorder.context()};
  if (nodes.sinks != nullptr) options.sinks = array_of(nodes.sinks, 1);
  ops::ScoreOptions scores{.softcap = parameter<f32>(node, 2)};
  if (nodes.mask != nullptr) {
    ArrayLayout layout = array_of(nodes.mask).layout();
    layout.set(1, nodes.query->ne[1], layout.stride(1));  // It may have rows of padding.
    scores.mask = array_of(nodes.mask).with_layout(layout);
  }
  const AnyOutput query = array_of(nodes.query);
  const AnyOutput out = with_tokens_and_heads_swapped(array_of(node));

  if (!nodes.reads_in_place()) {
    const Result<AnyArray> key = decoded(nodes, false, recorder);
    TILEWRIGHT_TRY(key.status());
    const Result<AnyArray> value = decoded(nodes, true, recorder);
    TILEWRIGHT_TRY(value.status());
    return ops::attention(query, *key, *value, out, options, scores);
  }
  if (nodes.key_rows == nullptr)
    return ops::attention(query, array_of(nodes.key), array_of(nodes.value), out, options, scores);

  const auto end_to_end = [](const AnyOutput& by_sequence) {
    const ArrayLayout& own = by_sequence.layout();
    const Index stride = own.stride(own.extent(1) > 1 ? 1 : 3);
    return by_sequence.with_layout(
        ArrayLayout(std::array{own.extent(3) * own.extent(1), own.extent(2), own.extent(0)},
                    std::array{stride, own.stride(2), own.stride(0)}));
  };
  const auto pool = [&](Node cache) {
    const AnyOutput rows = end_to_end(array_of(cache));
    return ScaledArray(rows.with_layout(rows.layout().with_axis(2)));
  };
  return ops::paged_attention(end_to_end(query), pool(nodes.key), pool(nodes.value),
                              row_table(nodes, recorder).sequences(), end_to_end(out), options,
                              scores);
}

}  // namespace

std::optional<Step> match_attention(const Fusion& fusion, Node node) {
  // The parameters are the scale, ALiBi's bias, the softcap, a precision and a bound on the keys.
  if (node->op != GGML_OP_FLASH_ATTN_EXT || !has_at_most(node, 6, 5) ||
      parameter<f32>(node, 1) != 0)
    return std::nullopt;
  const AttentionNodes nodes(node);
  const Node query = nodes.query;
  const auto can_decode = [](Node own) {
    return ggml_get_type_traits(own->type)->to_float != nullptr;
  };
  if (!is_floats(query) ||
      !(nodes.reads_in_place() || (can_decode(nodes.key) && can_decode(nodes.value))))
    return std::nullopt;
  const bool is_end_to_end = query->ne[1] == 1 || query->ne[3] == 1 ||
                             stride_of(query, 3) == query->ne[1] * stride_of(query, 1);
  if (nodes.key_rows != nullptr && (!is_end_to_end || fusion.nodes().contains(nodes.key_rows)))
    return std::nullopt;
  return Step{node, {}, std::bind_front(record_attention, node)};
}

}  // namespace tilewright::ggml
