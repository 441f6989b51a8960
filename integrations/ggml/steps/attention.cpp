// Flash attention. llama.cpp says with a mask what each query sees, and the operator skips the keys
// that the mask hides. In a cache that its sequences share, it also lists each sequence's rows.

#include "tilewright/ops/attention.hpp"

#include <numeric>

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
  Index tokens() const { return query->ne[1]; }  ///< Of each sequence.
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

/// The sequences of a step, as paged attention takes them. A block is a sequence's whole cache, or
/// one row of a cache that is shared. Layers share the table, and so one plan.
class BlockTable {
 public:
  explicit BlockTable(const AttentionNodes& nodes)
      : nodes_(nodes),
        blocks_(static_cast<std::size_t>(nodes.sequences() * width())),
        lengths_(static_cast<std::size_t>(nodes.sequences())) {
    std::iota(blocks_.begin(), blocks_.end(), 0);
    for (Index i = 0; i <= nodes.sequences(); ++i) starts_.push_back(i * nodes.tokens());
  }

  bool serves(const AttentionNodes& other) const {
    return other.mask == nodes_.mask && other.key_rows == nodes_.key_rows &&
           other.tokens() == nodes_.tokens() && other.sequences() == nodes_.sequences();
  }

  void update() {
    for (Index sequence = 0; Index & length : lengths_) length = visible_length(sequence++);
    if (nodes_.key_rows == nullptr) return;
    // A negative row is padding, which the mask hides.
    const std::span rows(static_cast<const i32*>(nodes_.key_rows->data), blocks_.size());
    std::ranges::transform(rows, blocks_.begin(), [](i32 row) { return std::max(row, 0); });
  }

  attention::Paged sequences() const {
    return {row_major(blocks_.data(), nodes_.sequences(), width()), lengths_, starts_};
  }

 private:
  Index width() const { return nodes_.key_rows != nullptr ? nodes_.keys() : 1; }

  /// llama.cpp pads the keys. If they counted, some workers would be given nothing but padding.
  Index visible_length(Index sequence) const {
    const Matrix<f16> mask =
        array_of(nodes_.mask).at<f16>({{0, sequence}, {0, nodes_.tokens()}, {0, nodes_.keys()}});
    const f16 hidden(-std::numeric_limits<f32>::infinity());
    Index longest = 0;
    for (Index row = mask.rows() - 1; row >= 0; --row) {
      Index length = mask.columns();
      while (length > longest && mask.address(row, length - 1)->bits == hidden.bits) --length;
      longest = length;
    }
    return longest;
  }

  AttentionNodes nodes_;
  std::vector<Index> blocks_;
  std::vector<Index> lengths_;
  std::vector<Index> starts_;
};

const BlockTable& block_table(const AttentionNodes& nodes, Recorder& recorder) {
  auto* table = recorder.find<BlockTable>([&](const BlockTable& own) { return own.serves(nodes); });
  if (table != nullptr) return *table;
  table = &recorder.keep(BlockTable(nodes));
  recorder.before_each_replay([table] { table->update(); });
  return *table;
}

/// Whether a BlockTable can be made before the graph runs, and the queries lie end to end.
bool can_be_paged(const AttentionNodes& nodes, const Nodes& graph) {
  const auto is_given = [&](Node own) { return own == nullptr || !graph.contains(owner_of(own)); };
  const Node query = nodes.query;
  return nodes.mask != nullptr && nodes.mask->type == GGML_TYPE_F16 && nodes.mask->ne[2] == 1 &&
         nodes.mask->view_src == nullptr && is_given(nodes.mask) && is_given(nodes.key_rows) &&
         (nodes.tokens() == 1 || nodes.sequences() == 1 ||
          stride_of(query, 3) == nodes.tokens() * stride_of(query, 1));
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
  GraphArrays arrays = GraphArrays().read(memory_of(stored)).write(out);
  if (nodes.key_rows != nullptr) arrays.read(memory_of(nodes.key_rows));
  TILEWRIGHT_TRY(
      ops::for_each_range({arrays, nodes.sequences() * keys, heads * size * bytes_of<f32>}, decode,
                          recorder.context()));
  return AnyArray(out);
}

Status record_attention(Node node, bool is_paged, Recorder& recorder) {
  const AttentionNodes nodes(node);
  AttentionOptions options{.scale = parameter<f32>(node, 0), .context = recorder.context()};
  if (nodes.sinks != nullptr) options.sinks = array_of(nodes.sinks, 1);
  ops::ScoreOptions scores{.softcap = parameter<f32>(node, 2)};
  if (nodes.mask != nullptr) {
    ArrayLayout layout = array_of(nodes.mask).layout();
    layout.set(1, nodes.tokens(), layout.stride(1));  // It may have rows of padding.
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
  if (!is_paged)
    return ops::attention(query, array_of(nodes.key), array_of(nodes.value), out, options, scores);

  const auto end_to_end = [](const AnyOutput& by_sequence) {
    const ArrayLayout& own = by_sequence.layout();
    const Index stride = own.stride(own.extent(1) > 1 ? 1 : 3);
    return by_sequence.with_layout(
        ArrayLayout(std::array{own.extent(3) * own.extent(1), own.extent(2), own.extent(0)},
                    std::array{stride, own.stride(2), own.stride(0)}));
  };
  const auto pool = [&](Node cache) {
    if (nodes.key_rows == nullptr)
      return ScaledArray(with_tokens_and_heads_swapped(array_of(cache)));
    const AnyOutput rows = end_to_end(array_of(cache));
    return ScaledArray(rows.with_layout(rows.layout().with_axis(2)));
  };
  return ops::paged_attention(end_to_end(query), pool(nodes.key), pool(nodes.value),
                              block_table(nodes, recorder).sequences(), end_to_end(out), options,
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
  const bool is_paged = can_be_paged(nodes, fusion.nodes());
  if (nodes.key_rows != nullptr && !is_paged) return std::nullopt;
  return Step{node, {}, std::bind_front(record_attention, node, is_paged)};
}

}  // namespace tilewright::ggml
