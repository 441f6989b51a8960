// The gated delta rule and Mamba-2's scan. ggml gives each one result, in which the outputs are
// followed by the states: first the last, and then those of one token earlier each, as many as were
// asked for.

#include "functions.hpp"
#include "matchers.hpp"
#include "tilewright/ops/recurrent.hpp"
#include "tilewright/ops/rows.hpp"

namespace tilewright::ggml {
namespace {

using ScanTokens =
    FunctionRef<Status(Range tokens, const AnyOutput& out, const AnyOutput& state_out,
                       const ops::RecurrentOptions& options)>;

/// Calls `scan` for runs of tokens, each of which ends where the node wants a state.
Status scan_in_runs(Node node, Node values, Node states, ops::RecurrentOptions options,
                    ScanTokens scan) {
  const Index tokens = values->ne[2];
  const AnyOutput out =
      array(static_cast<f32*>(node->data), {values->ne[3], tokens, values->ne[1], values->ne[0]});
  const ArrayLayout shape(std::array{values->ne[3], states->ne[2], states->ne[1], states->ne[0]});
  const Index state_size = values->ne[3] * states->ne[2] * states->ne[1] * states->ne[0];
  options.state = array_of(states);
  for (Index done = 0; done < tokens;) {
    const Index earlier = std::min<Index>(parameter<int>(node, 0), tokens - done) - 1;
    const Range run{done, tokens - earlier - done};
    const AnyOutput state_out(
        static_cast<f32*>(node->data) + ggml_nelements(values) + earlier * state_size, shape);
    TILEWRIGHT_TRY(scan(run, part_of(out, 2, run), state_out, options));
    options = {.state = state_out, .context = options.context};
    done = run.end();
  }
  return {};
}

Status record_delta_rule(Node node, Recorder& recorder) {
  const Node k = node->src[1];
  const Node v = node->src[2];
  const auto scan = [&](Range tokens, const AnyOutput& out, const AnyOutput& state_out,
                        const ops::RecurrentOptions& options) {
    // Here the key heads repeat in turn, and a state has a row for each element of the value.
    for (Range heads{0, k->ne[1]}; heads.begin < v->ne[1]; heads.begin += heads.size) {
      const auto shared = [&](int source) {
        return part_of(array_of(node->src[source]), 2, tokens);
      };
      const auto own = [&](int source) { return part_of(shared(source), 1, heads); };
      const auto gate = [&](int source) {
        return own(source).with_layout(own(source).layout().without_axis(0));
      };
      TILEWRIGHT_TRY(ops::gated_delta_rule(
          {shared(0), shared(1), own(2), gate(3), gate(4)}, part_of(out, 1, heads),
          part_of(state_out, 2, heads).transposed(),
          {.state = part_of(*options.state, 2, heads).transposed(), .context = options.context}));
    }
    return Status();
  };
  return scan_in_runs(node, v, node->src[5], {.context = recorder.context()}, scan);
}

Status record_ssd_scan(Node node, Recorder& recorder) {
  const Node given = node->src[2];
  auto& memory = recorder.keep(std::vector<f32>(static_cast<std::size_t>(ggml_nelements(given))));
  const AnyOutput dt = array(memory.data(), {given->ne[2], given->ne[1], given->ne[0]});
  epilogue::Program program;
  softplus(program, program.load(array_of(given, 3)));
  TILEWRIGHT_TRY(ops::evaluate(program, dt, recorder.context()));

  const Result<Matrix<const Index>> rows = recorder.indices(node->src[6]);
  TILEWRIGHT_TRY(rows.status());
  const auto scan = [&](Range tokens, const AnyOutput& out, const AnyOutput& state_out,
                        const ops::RecurrentOptions& options) {
    const auto own = [&](int source) { return part_of(array_of(node->src[source]), 2, tokens); };
    const AnyArray a = array(static_cast<const f32*>(node->src[3]->data), {node->src[3]->ne[1]});
    return ops::ssd_scan({own(1), part_of(dt, 1, tokens), a, own(4), own(5)}, out, state_out,
                         options);
  };
  return scan_in_runs(
      node, node->src[1], node->src[0],
      {.state_indices = std::span(rows->data(), static_cast<std::size_t>(rows->columns())),
       .context = recorder.context()},
      scan);
}

}  // namespace

std::optional<Step> match_scan(const Fusion& /*fusion*/, Node node) {
  const bool is_delta_rule = node->op == GGML_OP_GATED_DELTA_NET;
  if (!is_delta_rule && node->op != GGML_OP_SSM_SCAN) return std::nullopt;
  // In both, source 3 is the decay. Kimi's and Mamba-1's have one for each element of a key.
  if (!has_at_most(node, is_delta_rule ? 6 : 7, 1) || node->type != GGML_TYPE_F32 ||
      node->src[3]->ne[0] != 1 || !std::all_of(node->src, node->src + 6, [](Node own) {
        return own->type == GGML_TYPE_F32 && is_floats(own);
      }))
    return std::nullopt;
  if (is_delta_rule && node->src[2]->ne[1] % node->src[1]->ne[1] != 0) return std::nullopt;
  return Step{node, {}, std::bind_front(is_delta_rule ? record_delta_rule : record_ssd_scan, node)};
}

}  // namespace tilewright::ggml
