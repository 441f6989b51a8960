#include <chrono>

#include "planning.hpp"
#include "tilewright/ops/tuning.hpp"
#include "trial.hpp"

namespace tilewright::ops {
namespace {

/// A challenger must be this much faster, as less is usually noise.
constexpr double margin = 0.98;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

/// A hill climb from the planner's choice. Each challenger alternates with the leader, so that a
/// machine's changing speed falls on both.
class Search {
 public:
  Search(const ProductKind& kind, const TuneOptions& options, detail::Trial& trial,
         const Choice& start)
      : kind_(kind), options_(options), trial_(trial), leader_(start), tried_{start} {}

  struct Duel {
    double ratio;  ///< Of the challenger's time to the holder's.
    double holder_seconds;
  };

  Result<Duel> duel(const Choice& challenger, const Choice& holder, int rounds, bool may_give_up) {
    std::vector<double> ratios;
    std::vector<double> times;
    for (int round = 0; round < rounds; ++round) {
      const Result<double> held = seconds(holder);
      TILEWRIGHT_TRY(held.status());
      const Result<double> own = seconds(challenger);
      TILEWRIGHT_TRY(own.status());
      ratios.push_back(*own / *held);
      times.push_back(*held);
      if (spent() >= (may_give_up ? 1 : 1.5)) break;
      if (may_give_up && median(ratios) > (round == 0 ? 1.15 : 1)) break;
    }
    return Duel{median(ratios), median(times)};
  }

  Result<Choice> climb() {
    for (std::optional<Choice> before; before != leader_;) {
      before = leader_;
      for (const auto& part : pipeline::Auto::pipelines) {
        TILEWRIGHT_TRY(challenge({.pipeline = part.name(), .workers = leader_.workers}));
      }
      for (const auto& part : schedule::Auto::schedules) {
        TILEWRIGHT_TRY(challenge(
            {.pipeline = leader_.pipeline, .schedule = part.name(), .workers = leader_.workers}));
      }
      for (const bool up : {false, true}) TILEWRIGHT_TRY(try_neighbours(up));
    }
    return leader_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  double spent() const {
    return std::chrono::duration<double>(Clock::now() - start_).count() / options_.seconds;
  }

  Result<double> seconds(const Choice& choice) {
    if (options_.progress) options_.progress(std::min(spent(), 0.99));
    return trial_.seconds(choice);
  }

  /// Doubles or halves one thing at a time.
  Status try_neighbours(bool up) {
    const auto moved = [&](Index size, Index granule) {
      return round_up(up ? 2 * size : ceil_div(size, 2), granule);
    };
    const auto with = [&](const auto& change) {
      Choice choice = leader_;
      change(choice);
      return challenge(choice);
    };
    const bool whole_units = !kind_.format.empty() || options_.context.resolved_batch_invariant();
    const Index depth_granule = whole_units ? formats::unit_depth : 4;
    const Index threads = (*options_.context.resolved_executor())->concurrency();
    TILEWRIGHT_TRY(challenge(
        {.pipeline = leader_.pipeline, .workers = std::min(moved(*leader_.workers, 1), threads)}));
    TILEWRIGHT_TRY(
        with([&](Choice& next) { next.block->k = moved(next.block->k, depth_granule); }));
    TILEWRIGHT_TRY(with([&](Choice& next) { next.block->n = moved(next.block->n, 16); }));
    TILEWRIGHT_TRY(with([&](Choice& next) { next.block->m = moved(next.block->m, 6); }));
    if (leader_.stages) {
      TILEWRIGHT_TRY(with([&](Choice& next) { next.stages = moved(*next.stages, 1); }));
    }
    if (leader_.block->m >= kind_.shape.m || leader_.block->n >= kind_.shape.n) return {};
    TILEWRIGHT_TRY(
        with([&](Choice& next) { next.swizzle->height = moved(next.swizzle->height, 1); }));
    return with([&](Choice& next) { next.swizzle->direction = up ? Bands::rows : Bands::columns; });
  }

  /// The planner fills in what `partial` leaves open. What it refuses is skipped.
  Status challenge(const Choice& partial) {
    if (spent() >= 1) return {};
    const Result<Choice> choice = detail::choice_for(kind_, {options_.context, partial});
    if (!choice.ok() || std::find(tried_.begin(), tried_.end(), *choice) != tried_.end()) return {};
    tried_.push_back(*choice);
    const Result<Duel> outcome = duel(*choice, leader_, 5, true);
    if (outcome.ok() && outcome->ratio < margin) leader_ = *choice;
    return outcome.status();
  }

  const ProductKind& kind_;
  const TuneOptions& options_;
  detail::Trial& trial_;
  Choice leader_;
  std::vector<Choice> tried_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace

Result<Tuned> tune(const ProductKind& kind, const TuneOptions& options) {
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

  Search search(kind, options, *trial, *untuned);
  const Result<Choice> found = search.climb();
  TILEWRIGHT_TRY(found.status());
  const auto final = search.duel(*found, *untuned, *found == *untuned ? 1 : 9, false);
  TILEWRIGHT_TRY(final.status());
  if (options.progress) options.progress(1);

  ProductKind named = kind;  // A format has several spellings, and rows have the library's own.
  if (request->work.encoding)
    named = {kind.shape, kind.a, DType::f32, kind.b_storage,
             std::string(request->work.encoding->format)};
  const bool wins = *found != *untuned && final->ratio < margin;
  return Tuned{{request->machine.isa, request->machine.threads, named, wins ? *found : *untuned,
                "a search in this process", request->work.batch_invariant, request->work.fast_math},
               final->holder_seconds * (wins ? final->ratio : 1),
               final->holder_seconds};
}

}  // namespace tilewright::ops
