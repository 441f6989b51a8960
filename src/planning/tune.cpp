#include "planning.hpp"
#include "search.hpp"
#include "trial.hpp"

namespace tilewright::ops {
namespace {

/// The choices that a search tries for a product.
struct ProductMoves {
  const ProductKind& kind;
  const Context& context;
  detail::Search& search;

  const Choice& leader() const { return search.leader().choice; }

  Status try_all() const {
    for (const auto& part : pipeline::Auto::pipelines)
      TILEWRIGHT_TRY(challenge({.pipeline = part.name(), .workers = leader().workers}));
    for (const auto& part : schedule::Auto::schedules) {
      TILEWRIGHT_TRY(challenge(
          {.pipeline = leader().pipeline, .schedule = part.name(), .workers = leader().workers}));
    }
    TILEWRIGHT_TRY(try_neighbours(false));
    return try_neighbours(true);
  }

  /// Doubles or halves one thing at a time.
  Status try_neighbours(bool up) const {
    const auto move = [&](Index& size, Index granule) { size = detail::moved(size, up, granule); };
    const auto with = [&](const auto& change) {
      Choice choice = leader();
      change(choice);
      return challenge(choice);
    };
    const bool whole_units = !kind.format.empty() || context.resolved_batch_invariant();
    const Index workers =
        std::min<Index>(detail::moved(*leader().workers, up, 1), *context.resolved_threads());
    TILEWRIGHT_TRY(challenge({.pipeline = leader().pipeline, .workers = workers}));
    TILEWRIGHT_TRY(
        with([&](Choice& next) { move(next.block->k, whole_units ? formats::unit_depth : 4); }));
    TILEWRIGHT_TRY(with([&](Choice& next) { move(next.block->n, 16); }));
    TILEWRIGHT_TRY(with([&](Choice& next) { move(next.block->m, 6); }));
    if (leader().stages) TILEWRIGHT_TRY(with([&](Choice& next) { move(*next.stages, 1); }));
    if (leader().block->m >= kind.shape.m || leader().block->n >= kind.shape.n) return {};
    TILEWRIGHT_TRY(with([&](Choice& next) { move(next.swizzle->height, 1); }));
    return with([&](Choice& next) { next.swizzle->direction = up ? Bands::rows : Bands::columns; });
  }

  /// The planner fills in what `partial` leaves open. What it refuses is skipped.
  Status challenge(const Choice& partial) const {
    const Result<Choice> choice = detail::choice_for(kind, {context, partial});
    return choice.ok() ? search.challenge({*choice, *choice}) : Status();
  }
};

}  // namespace

Result<Tuned> tune(const ProductKind& kind, const TuneOptions& options) {
  TILEWRIGHT_TRY(tilewright::detail::check_not_recording());
  const auto [m, n, k] = kind.shape;
  if (std::min({m, n, k}) < 1) {
    return invalid_value("the shape is ", m, "x", n, "x", k, "; its sizes must be positive");
  }
  if (!(options.seconds > 0)) return invalid_value("seconds must be more than 0");
  const auto request = detail::request_for(kind, {options.context});
  TILEWRIGHT_TRY(request.status());
  const Result<Choice> untuned = detail::choice_for(kind, {options.context});
  TILEWRIGHT_TRY(untuned.status());
  Result<detail::Trial> trial = detail::Trial::of(kind, options.context);
  TILEWRIGHT_TRY(trial.status());

  ProductKind named = kind;  // A format has several spellings; rows use the canonical one.
  if (request->work.encoding)
    named = {kind.shape, kind.a, DType::f32, kind.b_storage,
             std::string(request->work.encoding->format)};
  const auto timer = [&](const Choice& choice) {
    return detail::seconds_of([&] { return trial->run(choice); });
  };
  detail::Search search(options, timer, {*untuned, *untuned});
  return search.climb(
      [&] {
        return ProductMoves{kind, options.context, search}.try_all();
      },
      {request->machine.isa,
       request->machine.threads,
       named,
       {},
       {},
       request->work.batch_invariant,
       request->work.fast_math});
}

}  // namespace tilewright::ops
