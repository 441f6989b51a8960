// The transformer layer. tilewright._ops.layer is its front, and has tuples like these structs.

#include "tilewright/ops/layer.hpp"

#include "attention.hpp"
#include "feed_forward.hpp"
#include "module.hpp"
#include "team.hpp"

namespace tilewright::python {
namespace {

bool is_a(nb::handle object, std::string_view name) {
  return Py_TYPE(object.ptr())->tp_name == name;
}

nb::dict fields_of(nb::handle tuple) { return nb::cast<nb::dict>(tuple.attr("_asdict")()); }

/// Converts a Layer, and keeps its parts alive.
class LayerArgument {
 public:
  explicit LayerArgument(Call& call) : call_(call) {}

  ops::Layer convert(nb::handle given) {
    ops::Layer layer{norms(given.attr("mixer_norms")), mixer(given.attr("mixer")),
                     projection(given.attr("output")), norms(given.attr("ffn_norms"))};
    layer.parallel = flag(given, "parallel");
    const nb::object ffn = given.attr("ffn");
    if (is_a(ffn, "DenseFfn")) layer.ffn = dense(ffn);
    if (is_a(ffn, "RoutedFfn")) layer.ffn = routed(ffn);
    return layer;
  }

 private:
  static bool flag(nb::handle owner, const char* name) {
    return flag_argument(owner.attr(name), name);
  }
  static Index integer(nb::handle owner, const char* name) {
    return integer_argument(owner.attr(name), name);
  }
  AnyArray array(nb::handle owner, const char* name) { return call_.array(owner.attr(name), name); }
  std::optional<Norm> norm(nb::handle owner, const char* name) {
    return call_.norm(owner.attr(name));
  }

  ops::Norms norms(nb::handle given) {
    return {norm(given, "input"), norm(given, "output"), norm(given, "sum")};
  }

  ops::Projection projection(nb::handle given) {
    return {call_.weights(given[0], "a weight"), call_.optional_array(given[1], "a bias"),
            lora_of(call_, given[2])};
  }

  std::optional<ops::Projection> optional_projection(nb::handle given) {
    return given.is_none() ? std::nullopt : std::optional(projection(given));
  }

  ops::Projections projections(nb::handle given) {
    for (const nb::handle own : given) projections_.push_back(projection(own));
    return projections_;
  }

  ops::Mixer mixer(nb::handle given) {
    if (is_a(given, "SelfAttention")) {
      return ops::SelfAttention{projections(given.attr("qkv")), integer(given, "head_size"),
                                norm(given, "query_norm"), norm(given, "key_norm"),
                                flag(given, "gated")};
    }
    if (is_a(given, "LatentAttention")) {
      return ops::LatentAttention{
          integer(given, "heads"),          optional_projection(given.attr("query_down")),
          norm(given, "query_norm"),        projection(given.attr("query")),
          projection(given.attr("latent")), norm(given, "latent_norm").value(),
          array(given, "expansion"),        flag(given, "separates_pairs")};
    }
    const nb::object own = given.attr("inputs");
    ops::RecurrentInputs inputs{projections(own.attr("projections")),
                                taps_of(array(own, "conv_weight")),
                                call_.optional_array(own.attr("conv_bias"), "conv_bias"),
                                array(own, "a_log"), array(own, "dt_bias")};
    if (is_a(given, "GatedDeltaNet"))
      return ops::GatedDeltaNet{inputs, norm(given, "norm").value(), flag(given, "interleaved")};
    return ops::Mamba2{inputs, array(given, "d"), norm(given, "norm").value(),
                       integer(given, "norm_groups")};
  }

  ops::DenseFfn dense(nb::handle given) {
    return {projection(given.attr("up")), projection(given.attr("down")),
            optional_projection(given.attr("gate")), activation_of(given.attr("activation"))};
  }

  ops::RoutedFfn routed(nb::handle given) {
    const nb::object experts = given.attr("experts");
    experts_.emplace(experts.attr("gate_up"), experts.attr("down"), experts.attr("up"));
    const nb::object shared = given.attr("shared");
    return {projection(given.attr("router")),
            integer(given, "top_k"),
            experts_->weights(),
            route_options(call_, fields_of(given.attr("routing"))),
            gate_options(call_, fields_of(experts), 2),
            shared.is_none() ? std::nullopt : std::optional(dense(shared)),
            optional_projection(given.attr("shared_gate"))};
  }

  Call& call_;
  std::vector<ops::Projection> projections_;
  std::optional<MoeArguments> experts_;
};

/// Converts None, a cache's pool, or a tuple of a recurrent mixer's two states.
ops::LayerState state_of(Call& call, nb::handle given) {
  if (given.is_none()) return {};
  if (!nb::isinstance<nb::tuple>(given)) return nb::cast<const Cache&>(given).use();
  return ops::RecurrentState{call.array(given[0], "the convolution's state", Access::write),
                             call.array(given[1], "the recurrent state", Access::write)};
}

void read_sequences(Call& call, nb::handle given, ops::LayerStep& step) {
  if (nb::isinstance<nb::tuple>(given)) {
    step.sequences = pages_of(call, nb::tuple(given));
  } else if (is_a(given, "range")) {
    step.sequences =
        ops::EvenBatch{{nb::cast<Index>(given.attr("start")), static_cast<Index>(nb::len(given))}};
  } else if (!given.is_none()) {
    const std::span<const Index> starts = call.index_vector(given, "cu_seqlens");
    step.sequences = attention::Varlen{starts, starts};
  }
}

void transformer_layer(nb::handle x, nb::handle given, nb::handle state, nb::handle step,
                       nb::handle out) {
  Call call;
  const AnyArray input = call.array(x, "x");
  const AnyOutput output = call.array(out, "out", Access::write);
  LayerArgument parts(call);
  const ops::Layer layer = parts.convert(given);
  const auto options = nb::cast<nb::dict>(step.attr("attention"));
  const AttentionArguments attention(call, options);
  ops::LayerStep own{.attention = attention.options, .scores = attention.scores};
  if (const nb::object rope = step.attr("rope"); !rope.is_none())
    own.rope = rope_of(call, nb::tuple(rope));
  if (const nb::object slots = step.attr("slots"); !slots.is_none())
    own.slots = call.index_vector(slots, "slots");
  read_sequences(call, step.attr("sequences"), own);
  if (const nb::object dtype = step.attr("dtype"); !dtype.is_none())
    own.dtype = parse_dtype(dtype, "dtype", Kinds::floats);
  if (const nb::object kept = step.attr("kept_tokens"); !kept.is_none())
    own.kept_tokens = call.index_vector(kept, "kept_tokens");
  if (const nb::object team = step.attr("team"); !team.is_none())
    own.team = &*nb::cast<OpenTeam&>(team.attr("_native"));
  if (const nb::object mask = step.attr("padding_mask"); !mask.is_none())
    own.padding_mask = call.array(mask, "padding_mask");
  const ops::LayerState remembered = state_of(call, state);
  run_or_record([&] { return ops::transformer_layer(input, layer, remembered, own, output); });
}

}  // namespace

void bind_layer(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("_transformer_layer", &transformer_layer, any, any, any, any, any);
}

}  // namespace tilewright::python
