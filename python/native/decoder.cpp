// The decoder layer and sampling. tilewright._ops.decoder and _models.sampling are their fronts.

#include "tilewright/ops/decoder.hpp"

#include "attention.hpp"
#include "feed_forward.hpp"
#include "module.hpp"
#include "team.hpp"
#include "tilewright/ops/sample.hpp"

namespace tilewright::python {
namespace {

/// Converts a tilewright._ops.decoder.DecoderLayer, and keeps its parts alive.
class LayerArgument {
 public:
  ops::DecoderLayer layer;

  LayerArgument(Call& call, nb::handle given)
      : layer{.attention_norm = *call.norm(given.attr("attention_norm")),
              .qkv = {},
              .query_norm = call.norm(given.attr("query_norm")),
              .key_norm = call.norm(given.attr("key_norm")),
              .output = projection(call, given.attr("output"), "output"),
              .ffn_norm = call.norm(given.attr("ffn_norm")).value_or(Norm{})} {
    for (const nb::handle own : given.attr("qkv")) qkv_.push_back(projection(call, own, "qkv"));
    layer.qkv = qkv_;
    const nb::object ffn = given.attr("ffn");
    if (ffn.is_none()) return;
    if (nb::hasattr(ffn, "router")) {
      experts_.emplace(ffn.attr("gate"), ffn.attr("down"), ffn.attr("up"));
      layer.ffn = ops::RoutedFfn{
          call.weights(ffn.attr("router"), "router"), integer_argument(ffn.attr("top_k"), "top_k"),
          flag_argument(ffn.attr("renormalize"), "renormalize"), experts_->weights()};
    } else {
      layer.ffn = ops::GatedFfn{
          projection(call, ffn.attr("gate"), "gate"), projection(call, ffn.attr("up"), "up"),
          projection(call, ffn.attr("down"), "down"), activation_of(ffn.attr("activation"))};
    }
  }

 private:
  static ops::Projection projection(Call& call, nb::handle pair, std::string_view name) {
    return {call.weights(pair[0], name), call.optional_array(pair[1], "a bias")};
  }

  std::vector<ops::Projection> qkv_;
  std::optional<MoeArguments> experts_;
};

void decoder_layer(nb::handle x, nb::handle layer, const Cache& cache, nb::handle step,
                   nb::handle out) {
  Call call;
  const AnyArray input = call.array(x, "x");
  const AnyOutput output = call.array(out, "out", Access::write);
  const LayerArgument weights(call, layer);
  const auto options = nb::cast<nb::dict>(step.attr("attention"));
  const AttentionArguments attention(call, options);
  ops::DecoderStep own{.rope = rope_of(call, nb::tuple(step.attr("rope"))),
                       .slots = call.index_vector(step.attr("slots"), "slots"),
                       .sequences = {},
                       .attention = attention.options,
                       .scores = attention.scores};
  if (const nb::object sequences = step.attr("sequences"); nb::isinstance<nb::tuple>(sequences)) {
    own.sequences = pages_of(call, nb::tuple(sequences));
  } else {
    own.sequences = ops::EvenBatch{integer_argument(sequences, "sequences")};
  }
  if (const nb::object kept = step.attr("kept_tokens"); !kept.is_none())
    own.kept_tokens = call.index_vector(kept, "kept_tokens");
  if (const nb::object team = step.attr("team"); !team.is_none())
    own.team = &*nb::cast<OpenTeam&>(team.attr("_native"));
  const ops::KVCache& pool = cache.use();
  run_or_record([&] { return ops::decoder_layer(input, weights.layer, pool, own, output); });
}

std::span<f32> logits_of(Call& call, nb::handle logits, Access access) {
  const AnyOutput row = call.array(logits, "logits", access);
  if (row.dtype() != DType::f32 || row.layout().rank() != 1 ||
      (row.columns() > 1 && row.layout().stride(0) != 1))
    raise(invalid_value("logits must be a contiguous vector of float32"));
  return {static_cast<f32*>(row.data()), static_cast<std::size_t>(row.columns())};
}

void penalize(nb::handle logits, nb::handle seen, f32 repetition) {
  Call call;
  check(ops::penalize(logits_of(call, logits, Access::write), call.index_vector(seen, "seen"),
                      {.repetition = repetition}));
}

Index sample(nb::handle logits, double uniform, double temperature, Index top_k, double top_p,
             double min_p, bool temperature_last) {
  Call call;
  return unwrap(ops::sample(logits_of(call, logits, Access::read), uniform,
                            {temperature, top_k, top_p, min_p, temperature_last}));
}

}  // namespace

void bind_decoder(nb::module_& module) {
  module.def("_decoder_layer", &decoder_layer);
  module.def("_penalize", &penalize);
  module.def("_sample", &sample);
}

}  // namespace tilewright::python
