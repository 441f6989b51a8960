// ggml's RoPE computes its angles in each node. Here the layers share one table, with a row for
// each token of the step.

#include "tilewright/ops/rope.hpp"

#include <cmath>

#include "matchers.hpp"
#include "tilewright/ops/rows.hpp"

namespace tilewright::ggml {
namespace {

/// The parameters of a ROPE node, in their order.
struct RopeParameters {
  int unused;
  int size;
  int mode;
  int keeps_fractions;  ///< Of the ends of YaRN's ramp.
  int original_context;
  f32 base;
  f32 frequency_scale;
  f32 extrapolation;
  f32 attention_factor;
  f32 beta_fast;
  f32 beta_slow;
  std::array<int, GGML_MROPE_SECTIONS> sections;
  int offset;

  static RopeParameters of(Node node) { return std::bit_cast<RopeParameters>(node->op_params); }

  /// A multimodal token has four positions. Returns the one that turns this pair.
  int axis_of(int pair) const {
    if ((mode & GGML_ROPE_TYPE_MROPE) == 0) return 0;
    int rest = pair % (sections[0] + sections[1] + sections[2] + sections[3]);
    if (mode == GGML_ROPE_TYPE_IMROPE) return rest / 3 < sections[rest % 3] ? rest % 3 : 3;
    int axis = 0;
    while (rest >= sections[axis]) rest -= sections[axis++];
    return axis;
  }
};

/// Fills some rows of a node's table. The angles are rounded as ggml's are, step by step in f32: at
/// large positions, exact ones would differ from those in a cache that stock llama.cpp has saved.
void fill_table(Node node, f32* table, Range tokens) {
  const auto rope = RopeParameters::of(node);
  const auto* const positions = static_cast<const i32*>(node->src[1]->data);
  const auto* const divisors =
      node->src[2] != nullptr ? static_cast<const f32*>(node->src[2]->data) : nullptr;
  const int pairs = rope.size / 2;
  const int axes = (rope.mode & GGML_ROPE_TYPE_MROPE) != 0 ? GGML_MROPE_SECTIONS : 1;
  const f32 ratio = std::pow(rope.base, -2 / static_cast<f32>(rope.size));
  const f32 gain = rope.attention_factor *
                   (rope.extrapolation != 0 ? 1 + 0.1F * std::log(1 / rope.frequency_scale) : 1);
  std::array<f32, 2> ramp{};
  ggml_rope_yarn_corr_dims(rope.size, rope.original_context, rope.base, rope.beta_fast,
                           rope.beta_slow, rope.keeps_fractions == 0, ramp.data());

  for (Index token = tokens.begin; token < tokens.end(); ++token) {
    std::array<f32, GGML_MROPE_SECTIONS> angles{};
    for (int axis = 0; axis < axes; ++axis)
      angles[axis] = static_cast<f32>(positions[axis * node->ne[2] + token]);
    for (int pair = 0; pair < pairs; ++pair) {
      const f32 plain = angles[rope.axis_of(pair)] / (divisors != nullptr ? divisors[pair] : 1);
      f32 angle = plain * rope.frequency_scale;
      if (rope.extrapolation != 0) {
        const f32 along = (static_cast<f32>(pair) - ramp[0]) / std::max(ramp[1] - ramp[0], 0.001F);
        const f32 share = (1 - std::clamp(along, 0.0F, 1.0F)) * rope.extrapolation;
        angle = angle * (1 - share) + plain * share;
      }
      table[token * rope.size + pair] = gain * std::cos(angle);
      table[token * rope.size + pairs + pair] = gain * std::sin(angle);
      for (f32& own : angles) own *= ratio;
    }
  }
}

struct RopeTable {
  Node first_user;
  std::vector<f32> values;
  std::vector<Index> rows;  ///< For each token of each batch.

  bool serves(Node node) const {
    return node->src[1] == first_user->src[1] && node->src[2] == first_user->src[2] &&
           node->ne[3] == first_user->ne[3] &&
           std::ranges::equal(node->op_params, first_user->op_params);
  }
};

Status record_rope(Node node, Recorder& recorder) {
  const auto rope = RopeParameters::of(node);
  const Index tokens = node->ne[2];
  const auto view = [&](const RopeTable& own) {
    return array(own.values.data(), {tokens, rope.size});
  };
  auto* table = recorder.find<RopeTable>([&](const RopeTable& own) { return own.serves(node); });
  if (table == nullptr) {
    table = &recorder.keep(
        RopeTable{node, std::vector<f32>(static_cast<std::size_t>(tokens * rope.size)), {}});
    for (Index i = 0; i < tokens * node->ne[3]; ++i) table->rows.push_back(i % tokens);
    GraphArrays arrays = GraphArrays().read(memory_of(node->src[1])).write(view(*table));
    if (node->src[2] != nullptr) arrays.read(memory_of(node->src[2]));
    TILEWRIGHT_TRY(ops::for_each_range({arrays, tokens, rope.size * bytes_of<f32>},
                                       std::bind_front(fill_table, node, table->values.data()),
                                       recorder.context()));
  }
  return ops::rope(array_of(node->src[0]),
                   {table->rows, view(*table), rope.mode == GGML_ROPE_TYPE_NORMAL, rope.offset},
                   array_of(node), recorder.context());
}

}  // namespace

std::optional<Step> match_rope(const Fusion& /*fusion*/, Node node) {
  constexpr int parameters = sizeof(RopeParameters) / sizeof(int);
  if (node->op != GGML_OP_ROPE || !has_at_most(node, 3, parameters) || !is_float_rows(node) ||
      !is_float_rows(node->src[0]))
    return std::nullopt;
  const auto rope = RopeParameters::of(node);
  const bool has_sections =
      (rope.mode == GGML_ROPE_TYPE_MROPE || rope.mode == GGML_ROPE_TYPE_IMROPE) &&
      std::ranges::max(rope.sections) > 0;
  if (rope.mode != GGML_ROPE_TYPE_NORMAL && rope.mode != GGML_ROPE_TYPE_NEOX && !has_sections)
    return std::nullopt;
  return Step{node, {}, std::bind_front(record_rope, node)};
}

}  // namespace tilewright::ggml
