#include "search.hpp"

namespace tilewright::ops::detail {
namespace {

/// A challenger must be this much faster, as less is usually noise.
constexpr double margin = 0.98;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace

Result<double> seconds_of(FunctionRef<Status()> call) {
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  constexpr Seconds long_enough(0.004);

  // The first call plans and allocates, so it counts only if it is long.
  Clock::time_point start = Clock::now();
  TILEWRIGHT_TRY(call());
  if (const Seconds first = Clock::now() - start; first > 5 * long_enough) return first.count();

  start = Clock::now();
  for (double calls = 1;; ++calls) {
    TILEWRIGHT_TRY(call());
    if (const Seconds all = Clock::now() - start; all > long_enough) return all.count() / calls;
  }
}

Status Search::challenge(const Entry& entry) {
  if (is_over() || std::ranges::count(tried_, entry.settled) > 0) return {};
  tried_.push_back(entry.settled);
  const Result<Duel> outcome = duel(entry.choice, leader_.choice, 5, true);
  if (outcome.ok() && outcome->ratio < margin) leader_ = entry;
  return outcome.status();
}

Result<Tuned> Search::climb(FunctionRef<Status()> round, Tuning::Row row) {
  for (std::optional<Choice> before; before != leader_.choice;) {
    before = leader_.choice;
    TILEWRIGHT_TRY(round());
  }
  const bool has_moved = leader_.choice != start_;
  const Result<Duel> last = duel(leader_.choice, start_, has_moved ? 9 : 1, false);
  TILEWRIGHT_TRY(last.status());
  if (options_.progress) options_.progress(1);

  const bool wins = has_moved && last->ratio < margin;
  row.choice = wins ? leader_.choice : start_;
  row.source = "a search in this process";
  return Tuned{row, last->holder_seconds * (wins ? last->ratio : 1), last->holder_seconds};
}

Result<Search::Duel> Search::duel(const Choice& challenger, const Choice& holder, int rounds,
                                  bool may_give_up) {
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

Result<double> Search::seconds(const Choice& choice) {
  if (options_.progress) options_.progress(std::min(spent(), 0.99));
  return timer_(choice);
}

}  // namespace tilewright::ops::detail
