#include "lora.hpp"

#include "tilewright/device/launch.hpp"
#include "weight_view.hpp"

namespace tilewright::ops::detail {
namespace {

Status check_lora(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
                  const epilogue::Program& epilogue, const LinearOptions& options) {
  using Products = tilewright::detail::SlicedGemm<void, Parts>;
  const auto& [a, b, scale] = *options.lora;
  TILEWRIGHT_TRY(Products::check("w", view_of(w), out, options.activations));
  TILEWRIGHT_TRY(Products::check("lora's a", view_of(a), out, ActivationFormat::automatic));
  TILEWRIGHT_TRY(Products::check("lora's b", view_of(b), out, ActivationFormat::automatic));
  TILEWRIGHT_TRY(check_lora_shapes(*options.lora, x, out));
  if (options.second_w || epilogue.products() > 1)
    return invalid_value("lora is given; w must then be one matrix, with one product");
  const Choice& choice = options.execution.choice;
  if (choice != Choice{.schedule = choice.schedule, .workers = choice.workers})
    return invalid_value("lora is given; only schedule and workers may then be chosen");
  if (options.norm)
    TILEWRIGHT_TRY(tilewright::detail::AnyPrologue(*options.norm).check(x, out, epilogue));
  TILEWRIGHT_TRY(tilewright::detail::check_writable("out", out));

  const auto plain = [](const LinearWeights& own) {
    return own.packed() == nullptr ? own.plain() : AnyArray(row_major<const f32>(nullptr, 0, 0));
  };
  const auto inputs = std::to_array<epilogue::Operand>(
      {{"x", x}, {"w", plain(w)}, {"lora's a", plain(a)}, {"lora's b", plain(b)}});
  return tilewright::detail::check_epilogue(epilogue, out, out.layout(), inputs,
                                            tilewright::detail::Reductions::allowed);
}

}  // namespace

Status check_lora_shapes(const Lora& lora, const AnyArray& x, const AnyArray& out) {
  const ArrayLayout down = lora.a.layout();
  const ArrayLayout up = lora.b.layout();
  if (down.extent(0) != x.columns() || up.extent(1) != out.columns() ||
      down.extent(1) != up.extent(0)) {
    return invalid_value("lora's a has shape ", down.shape_text(), " and its b has shape ",
                         up.shape_text(), "; they must be [rank, ", x.columns(), "] and [",
                         out.columns(), ", rank]");
  }
  return {};
}

Status lora_linear(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
                   const epilogue::Program& epilogue, const LinearOptions& options) {
  TILEWRIGHT_TRY(check_lora(x, w, out, epilogue, options));
  const WeightView own_w = view_of(kept_weights(w));
  const WeightView own_a = view_of(kept_weights(options.lora->a));
  const WeightView own_b = view_of(kept_weights(options.lora->b));
  const TransposedWeights<void> base(own_w);
  const TransposedWeights<void> down(own_a);
  const TransposedWeights<void> up(own_b);
  const Index tokens = view(x).height();

  // Each block computes x × aᵀ for itself, so the blocks are as wide as the workers allow.
  const Tiling tiling{.rows = {.size = tokens, .block = 528, .least = 64},
                      .columns = {.size = base.width(), .least = 64}};
  const auto body = [x, out, base, down, up, scale = options.lora->scale, norm = options.norm,
                     &terms = kept(epilogue)](Worker<Parts>& worker, const Item& item) {
    const Staged own = worker.stage(view(x).rows(item.rows),
                                    {.weights = base.dtype(), .prologue = norm, .reusable = true});
    const Tile narrow = worker.matmul(own, down);
    worker.assign(narrow, narrow * scale);
    const Index step = std::max<Index>(round_down((64 << 10) / item.rows.size, 1024), 1024);
    for (const Range outputs : worker.steps(item.columns, step)) {
      const Tile sums = worker.matmul(own, base.columns(outputs));
      worker.matmul_add(sums, narrow, up.columns(outputs));
      worker.store(view(out).rows(item.rows).columns(outputs), sums, terms);
    }
  };
  const Result<Execution> execution = with_default_tuning(options.execution);
  TILEWRIGHT_TRY(execution.status());
  const LaunchOptions how{.context = execution->context,
                          .schedule = execution->choice.schedule,
                          .workers = execution->choice.workers,
                          .tuning = execution->tuning,
                          .activations = options.activations,
                          .kind = {"lora_linear",
                                   {tokens, base.width(), base.height()},
                                   1,
                                   name_of(x.dtype()),
                                   view_of(w).format()}};
  const auto arrays = [&] {
    GraphArrays all;
    if (options.norm) all.read(options.norm->weight, options.norm->bias);
    return all.read(x, own_w.plain(), own_a.plain(), own_b.plain())
        .write(out)
        .use_operands_of(epilogue);
  };
  if (recording != nullptr && tilewright::detail::reduces(epilogue))
    return invalid_value("lora is given; in a graph, the epilogue must then not reduce");
  return with_reductions(epilogue, how.context.resolved_batch_invariant(), [&] {
    return launch_or_record(arrays, schedule::Auto{}, tiling, body, how);
  });
}

}  // namespace tilewright::ops::detail
