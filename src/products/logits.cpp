#include "tilewright/ops/logits.hpp"

#include "tilewright/device/launch.hpp"
#include "weight_view.hpp"

namespace tilewright::ops {
namespace {

using detail::kept;
using LogitsWorker = Worker<detail::Parts>;

/// How the logits of a block of rows are reduced to one state.
struct LogitsReduction {
  std::string_view name;
  FunctionRef<Tile(LogitsWorker&, const Item&)> begin;

  /// Updates the state with the logits of some columns, which it may overwrite.
  FunctionRef<void(LogitsWorker&, const Item&, const Tile& state, const Tile& logits, Range)>
      update;

  FunctionRef<void(LogitsWorker&, const Tile& into, const Tile& from)> merge;
  FunctionRef<void(LogitsWorker&, const Item&, const Tile& state)> finish;

  /// Returns the lists that it reads and the arrays that it writes.
  FunctionRef<GraphArrays()> arrays;
};

/// Checks the arguments. `out` must have x's rows, each with `columns` values, or else no last
/// axis.
Status check_reduced(std::string_view name, const AnyArray& out, std::optional<Index> columns,
                     tilewright::detail::Kinds kinds, const AnyArray& x, const LinearWeights& w,
                     const LogitsOptions& options) {
  using namespace tilewright::detail;
  TILEWRIGHT_TRY(check_array("x", x));
  Result<ArrayLayout> shape = linear_shape(x.layout(), w.layout());
  TILEWRIGHT_TRY(shape.status());
  if (options.bias) TILEWRIGHT_TRY(check_vector("bias", *options.bias, shape->extent(0)));
  if (options.softcap && !(*options.softcap >= 0 && std::isfinite(*options.softcap))) {
    return invalid_value("softcap is ", std::to_string(*options.softcap),
                         "; it must be finite, and at least 0");
  }
  if (columns) shape->set(0, *columns, 1);
  TILEWRIGHT_TRY(check_shaped(name, out, columns ? *shape : shape->without_axis(0), kinds));
  TILEWRIGHT_TRY(check_output(name, out, {{"x", x}, {"bias", options.bias}}));
  if (options.norm) TILEWRIGHT_TRY(options.norm->check(x, out));
  return SlicedGemm<void, detail::Parts>::check("w", detail::view_of(w), out, options.activations);
}

Status reduce_logits(const AnyArray& x, const LinearWeights& w, const LogitsOptions& options,
                     const LogitsReduction& reduction) {
  const Result<const Tuning*> tuning = default_tuning();
  TILEWRIGHT_TRY(tuning.status());
  const WeightView layer = detail::view_of(detail::kept_weights(w));
  const TransposedWeights<void> head(layer);
  const Index tokens = view(x).height();

  // A tile of logits has about this many elements, so a few rows still stream long runs of weights.
  // In batch-invariant mode, neither its width nor the cuts between workers depend on the rows.
  constexpr Index tile_elements = 256 << 10;
  const bool invariant = options.context.resolved_batch_invariant();
  const Index rows = tilewright::detail::even_piece(tokens, invariant ? 264 : 528, 12);
  const Index step =
      invariant ? 2048 : std::clamp<Index>(round_down(tile_elements / rows, 512), 512, 16384);
  const Tiling tiling{.rows = {tokens, rows}, .depth = {head.width(), step}};

  const auto body = [x, head, step, reduction, &options = kept(options)](LogitsWorker& worker,
                                                                         const Item& item) {
    const Staged own =
        worker.stage(view(x).rows(item.rows),
                     {.weights = head.dtype(), .prologue = options.norm, .reusable = true});
    const Tile state = reduction.begin(worker, item);
    for (const Range words : worker.steps(item.depth, step)) {
      const Tile logits = worker.matmul(own, head.columns(words));
      if (options.bias)
        worker.assign(logits, logits + worker.load(view(*options.bias).columns(words)));
      if (const f32 cap = options.softcap.value_or(0); cap > 0)
        worker.assign(logits, tanh(logits / cap) * cap);
      reduction.update(worker, item, state, logits, words);
    }
    const auto merge = [&](const Tile& into, const Tile& from) {
      reduction.merge(worker, into, from);
    };
    if (worker.combine(state, merge)) reduction.finish(worker, item, state);
  };
  const LaunchOptions how{.context = options.context,
                          .tuning = *tuning,
                          .activations = options.activations,
                          .kind = {reduction.name,
                                   {tokens, head.width(), head.height()},
                                   1,
                                   name_of(x.dtype()),
                                   layer.format()}};
  const auto arrays = [&] {
    GraphArrays all = reduction.arrays().read(x, layer.plain(), options.bias);
    return options.norm ? all.read(options.norm->weight, options.norm->bias) : all;
  };
  if (invariant)
    return detail::launch_or_record(arrays, schedule::SplitK<AnySwizzle, 16>{}, tiling, body, how);
  return detail::launch_or_record(arrays, schedule::Auto{}, tiling, body, how);
}

/// An array with a value for each row, as one column.
View<void> column_of(const AnyOutput& array) {
  return view(array.with_layout(array.layout().with_axis(0)));
}

Status check_targets(std::span<const Index> targets, Index rows, Index columns, Index ignored) {
  if (std::ssize(targets) != rows) {
    return invalid_value("there are ", targets.size(),
                         " targets; there must be one for each of x's ", rows, " rows");
  }
  for (const Index& target : targets) {
    if (target == ignored || (target >= 0 && target < columns)) continue;
    return invalid_value("targets[", &target - targets.data(), "] is ", target,
                         "; it must be from 0 to ", columns - 1, ", or the ignore_index, ",
                         ignored);
  }
  return {};
}

}  // namespace

Status linear_logsumexp(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
                        const LogitsOptions& options) {
  TILEWRIGHT_TRY(check_reduced("out", out, {}, tilewright::detail::Kinds::floats, x, w, options));
  const auto begin = [](LogitsWorker& worker, const Item& item) {
    return OnlineSoftmax::begin(worker, item).state();
  };
  const auto update = [](LogitsWorker& worker, const Item&, const Tile& state, const Tile& logits,
                         Range) { OnlineSoftmax(state).update(worker, logits); };
  const auto merge = [](LogitsWorker& worker, const Tile& into, const Tile& from) {
    OnlineSoftmax(into).merge(worker, OnlineSoftmax(from));
  };
  const auto finish = [=](LogitsWorker& worker, const Item& item, const Tile& state) {
    worker.store(column_of(out).rows(item.rows), OnlineSoftmax(state).log_sum_exp());
  };
  const auto arrays = [&] { return GraphArrays().write(out); };
  return reduce_logits(
      x, w, options,
      {"linear_logsumexp", kept(begin), kept(update), kept(merge), kept(finish), arrays});
}

Status linear_cross_entropy(const AnyArray& x, const LinearWeights& w,
                            std::span<const Index> targets, const AnyOutput& out,
                            const LogitsOptions& options, Index ignore_index) {
  TILEWRIGHT_TRY(check_reduced("out", out, {}, tilewright::detail::Kinds::floats, x, w, options));
  const View<void> losses = column_of(out);
  TILEWRIGHT_TRY(detail::check_indices([&] { return GraphArrays().read(targets); },
                                       [=, rows = losses.height(), n = w.layout().extent(1)] {
                                         return check_targets(targets, rows, n, ignore_index);
                                       }));

  // The state is a softmax's two columns, and then the target's logit, which is 0 until it is seen.
  const auto softmax = [](const Tile& state) { return OnlineSoftmax(state.columns({0, 2})); };
  const auto picked = [](const Tile& state) { return state.columns({2, 1}); };
  const auto begin = [=](LogitsWorker& worker, const Item& item) {
    const Tile state = worker.state(item.rows.size, 3, 0);
    if (!item.continues) softmax(state).clear(worker);
    return state;
  };
  const auto update = [=](LogitsWorker& worker, const Item& item, const Tile& state,
                          const Tile& logits, Range words) {
    const IndexList own = IndexList(targets).part(item.rows);
    worker.assign(picked(state), picked(state) + worker.gather_columns(logits, own, words.begin));
    softmax(state).update(worker, logits);
  };
  const auto merge = [=](LogitsWorker& worker, const Tile& into, const Tile& from) {
    softmax(into).merge(worker, softmax(from));
    worker.assign(picked(into), picked(into) + picked(from));
  };
  const auto finish = [=](LogitsWorker& worker, const Item& item, const Tile& state) {
    // Subtracting the two logits first keeps a small loss precise.
    const OnlineSoftmax all = softmax(state);
    const Tile own = worker.evaluate((all.largest() - picked(state)) + log(all.total()));
    for (Index row = 0; row < own.height(); ++row) {
      if (IndexList(targets)[item.rows.begin + row] == ignore_index)
        worker.assign(own.rows({row, 1}), 0);
    }
    worker.store(losses.rows(item.rows), own);
  };
  const auto arrays = [&] { return GraphArrays().read(targets).write(out); };
  return reduce_logits(
      x, w, options,
      {"linear_cross_entropy", kept(begin), kept(update), kept(merge), kept(finish), arrays});
}

Status linear_topk(const AnyArray& x, const LinearWeights& w, Index k, const AnyOutput& values,
                   const AnyOutput& indices, const LogitsOptions& options) {
  using tilewright::detail::Kinds;
  TILEWRIGHT_TRY(linear_shape(x.layout(), w.layout()).status());
  const Index n = w.layout().extent(1);
  if (k < 0 || k > n) return invalid_value("k is ", k, "; it must be from 0 to w's ", n, " rows");
  if (n > 1 << 24) return invalid_value("w has ", n, " rows; it must have at most 2^24");
  if (indices.dtype() != DType::i32)
    return invalid_type("indices is ", name_of(indices.dtype()), "; it must be i32");
  TILEWRIGHT_TRY(check_reduced("values", values, k, Kinds::floats, x, w, options));
  TILEWRIGHT_TRY(check_reduced("indices", indices, k, Kinds::integers, x, w, options));
  TILEWRIGHT_TRY(tilewright::detail::check_disjoint("values", values, "indices", indices));

  const auto best = [k](const Tile& state) { return state.columns({0, k}); };
  const auto labels = [k](const Tile& state) { return state.columns({k, k}); };
  const auto begin = [=](LogitsWorker& worker, const Item& item) {
    constexpr f32 infinity = std::numeric_limits<f32>::infinity();
    const Tile state = worker.state(item.rows.size, 2 * k, infinity);
    if (!item.continues) worker.assign(best(state), -infinity);
    return state;
  };
  const auto update = [=](LogitsWorker& worker, const Item&, const Tile& state, const Tile& logits,
                          Range words) {
    worker.keep_largest(best(state), labels(state), logits, words.begin);
  };
  const auto merge = [=](LogitsWorker& worker, const Tile& into, const Tile& from) {
    worker.keep_largest(best(into), labels(into), best(from), labels(from));
  };
  const auto finish = [=](LogitsWorker& worker, const Item& item, const Tile& state) {
    worker.sort_largest(best(state), labels(state));
    worker.store(view(values).rows(item.rows), best(state));
    worker.store(view(indices).rows(item.rows), labels(state));
  };
  const auto arrays = [&] { return GraphArrays().write(values, indices); };
  return reduce_logits(
      x, w, options, {"linear_topk", kept(begin), kept(update), kept(merge), kept(finish), arrays});
}

}  // namespace tilewright::ops
