// Puts each distributed operator together from the CPU's patterns, and a gather or a scatter.

#include "team.hpp"

#include "tilewright/dist/any_pattern.hpp"

namespace tilewright::ops::aicore::detail {
namespace {

using tilewright::detail::real;
using tilewright::dist::Census;

bool is_reduction(Collective own) {
  return own == Collective::matmul_all_reduce || own == Collective::matmul_reduce_scatter;
}

const std::vector<ChipWeights>& groups_of(const Card& card) {
  return card.network ? card.network->down : card.weights;
}

/// The sizes of the ranks, and the rows that their pattern sends. It must not be moved.
class Routes {
 public:
  explicit Routes(const Team& team) : census_(census_of(team)), traffic_(traffic_of(team)) {}

  const Census& census() const { return census_; }
  const Traffic& traffic() const { return traffic_; }

 private:
  static Census census_of(const Team& team) {
    Census census;
    for (const Card& card : team.cards) {
      const std::span<const Index> counts = card.routes ? card.routes->counts : card.counts;
      Index rows = card.x.rows();
      if (is_reduction(team.collective))
        rows = even_part(rows, std::ssize(team.cards), census.ranks()).size;
      if (team.collective >= Collective::grouped_matmul_all_to_all) {
        rows = 0;
        for (const Index count : counts) rows += std::clamp<Index>(count, 0, 1 << 24);
      }
      if (team.collective >= Collective::all_to_all_grouped_matmul)
        require_ok(dist::detail::AnyPattern::check_counts(counts, "x", rows));
      census.add(rows, std::ssize(groups_of(card)), counts);
    }
    return census;
  }

  Traffic traffic_of(const Team& team) const {
    if (team.collective < Collective::all_to_all_grouped_matmul)
      return dist::detail::AnyPattern(dist::AllGather{}).traffic(census_, 1);
    for (int home = 0; const Card& card : team.cards) {
      const dist::AllToAllV pattern{card.routes ? card.routes->counts : card.counts};
      require_ok(dist::detail::AnyPattern(pattern).check(census_, home, census_.rows(home)));
      ++home;
    }
    return dist::detail::AnyPattern(dist::AllToAllV{}).traffic(census_, 1);
  }

  Census census_;
  Traffic traffic_;
};

/// The outputs of a product that all the ranks with weights must agree on.
Index common_n(const Team& team, const std::vector<ChipWeights>& (*layers)(const Card&)) {
  std::optional<Index> n;
  for (const Card& card : team.cards) {
    for (const ChipWeights& own : layers(card)) {
      require(n.value_or(own.n()) == own.n(), "the ranks' weights have ", n.value_or(0), " and ",
              own.n(), " outputs; they must have as many");
      n = own.n();
    }
  }
  require(n.has_value(), "no rank has any weights");
  return *n;
}

void add_moe(const Team& team, const Traffic& traffic, Kernel& kernel, Exchange& exchange,
             DType wire) {
  const Index inner = common_n(
      team, [](const Card& card) -> auto& { return card.network->first; });
  std::vector<Side> there;
  std::vector<Side> back;
  for (int rank = 0; const Card& card : team.cards) {
    const Network& network = *card.network;
    const AnyOutput hidden = kernel.arrays().allocate("the intermediate", card.x.dtype(),
                                                      traffic.rows(rank), inner, rank);
    there.push_back({card.x,
                     network.first,
                     hidden,
                     network.activation,
                     {},
                     network.second,
                     card.routes->tokens(),
                     network.norm});
    back.push_back({hidden, network.down,
                    rank < kernel.cards()
                        ? card.routes->allocate_results(kernel, wire, card.out.columns(), rank)
                        : AnyOutput(),
                    network.after_down});
    ++rank;
  }
  exchange.gather(traffic, there, false);
  kernel.barrier();
  exchange.scatter(traffic, back, wire, Arrival::placed);
  kernel.barrier();
  for (Index rank = 0; rank < kernel.cards(); ++rank) {
    const Card& card = nth(team.cards, rank);
    card.routes->combine(kernel, nth(back, rank).out, card.out, card.network->last, rank);
  }
}

void add_operator(const Team& team, const Traffic& traffic, Kernel& kernel, Exchange& exchange,
                  bool is_exact) {
  const DType out = team.cards[0].out.dtype();
  const DType wire = is_exact || !is_element(out) ? DType::f32 : out;
  for (const Card& card : team.cards) {
    kernel.arrays().declare("x", card.x);
    kernel.arrays().declare("out", card.out);
  }
  if (team.collective == Collective::moe) return add_moe(team, traffic, kernel, exchange, wire);
  std::vector<Side> sides;
  for (const Card& card : team.cards)
    sides.push_back({card.x, card.weights, card.out, card.at_site, card.at_home});
  if (team.collective == Collective::all_gather_matmul ||
      team.collective == Collective::all_to_all_grouped_matmul)
    return exchange.gather(traffic, sides, team.collective == Collective::all_gather_matmul);
  exchange.scatter(traffic, sides, wire,
                   team.collective == Collective::matmul_all_reduce       ? Arrival::summed_for_all
                   : team.collective == Collective::matmul_reduce_scatter ? Arrival::summed
                                                                          : Arrival::placed);
}

/// About how many operations all the cards record.
double operations_of(const Team& team, const Traffic& traffic) {
  double operations = 0;
  for (int rank = 0; const Card& card : team.cards) {
    const double rows = real(std::max<Index>(traffic.rows(rank++), 128));
    const double bytes = real(element_bytes(card.x.dtype()));
    for (const ChipWeights& own :
         std::span(groups_of(card)).first(groups_of(card).empty() ? 0 : 1)) {
      operations +=
          rows * bytes *
          (real(own.n()) * real(own.k) / (128 * 256 * 36) + real(own.n() + own.k) / 8192) *
          (card.network ? 3 : 1);
    }
  }
  return operations;
}

}  // namespace

std::vector<ArrayLayout> Team::shapes() const {
  require(cards.size() >= 2 && std::ssize(cards) <= model::Links::most_cards, "there are ",
          cards.size(), " ranks; there must be from 2 to ", model::Links::most_cards);
  const Routes routes(*this);
  std::vector<ArrayLayout> all;
  for (int rank = 0; const Card& card : cards) {
    const AnyArray& first = cards[0].x;
    const bool is_gather =
        !is_reduction(collective) && collective != Collective::grouped_matmul_all_to_all;
    require(card.x.dtype() == first.dtype() && (!is_gather || card.x.columns() == first.columns()),
            "rank ", rank, "'s x is ", name_of(card.x.dtype()), " of ",
            card.x.layout().shape_text(), "; it must be like rank 0's, ", name_of(first.dtype()),
            " of ", first.layout().shape_text());
    require(is_gather || card.x.rows() == routes.traffic().rows(rank), "rank ", rank, "'s x has ",
            card.x.rows(), " rows; the other ranks' sizes give it ", routes.traffic().rows(rank));
    const Index rows = collective == Collective::moe || collective == Collective::matmul_all_reduce
                           ? card.x.rows()
                       : is_gather ? routes.traffic().rows(rank)
                                   : routes.census().rows(rank);
    const Index n = collective == Collective::all_gather_matmul ? card.weights[0].n()
                                                                : common_n(*this, &groups_of);
    all.emplace_back(std::array{rows, n});
    ++rank;
  }
  return all;
}

Result<Run> Team::run(const Settings& settings) const {
  constexpr double most_operations = 700'000;
  const std::string_view schedule = settings.choice.schedule;
  require(schedule == "auto" || schedule == "data_parallel", "schedule is '", schedule,
          "'; for a distributed operator on chips it must be auto or data_parallel");
  require(!settings.on_chip.fp8_activations,
          "the activations of a distributed operator on chips stay as they are");
  const Routes routes(*this);
  const bool samples =
      settings.on_chip.sample && settings.on_chip.arithmetic == model::Arithmetic::skipped;
  const auto run_halves = [&](Halves halves, const Settings& own, Index count) {
    std::optional<Exchange> exchange;
    const bool may_cut =
        own.on_chip.sample && own.on_chip.arithmetic == model::Arithmetic::skipped && count == 1;
    Run run = value_of(run_kernel(own, count, [&](Kernel& kernel, Run& /*run*/) {
      exchange.emplace(kernel, own, halves,
                       may_cut ? most_operations / 2 : std::numeric_limits<double>::infinity());
      add_operator(*this, routes.traffic(), kernel, *exchange, own.communication.exact);
    }));
    exchange->extrapolate(run.report);
    run.communication = exchange->communication();
    return run;
  };
  const bool is_large = samples && operations_of(*this, routes.traffic()) > most_operations;
  Run run = run_halves(Halves::both, settings, is_large ? 1 : std::ssize(cards));
  if (!settings.measures_hidden) return run;

  Settings timed = without_arithmetic(settings);
  timed.on_chip.edit = {};
  const auto alone = [&](Halves halves) {
    return run_halves(halves, timed, 1).report.microseconds - run.report.start_microseconds;
  };
  const double transfers = alone(Halves::transfers);
  const double exposed =
      run.report.microseconds - run.report.start_microseconds - alone(Halves::products);
  run.hidden = transfers > 0 ? std::clamp(1 - exposed / transfers, 0.0, 1.0) : 0;
  return run;
}

}  // namespace tilewright::ops::aicore::detail
