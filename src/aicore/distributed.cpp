// Checks the ranks' arguments, or makes placeholders for them.

#include "../products/program_builder.hpp"
#include "../products/weight_view.hpp"
#include "team.hpp"
#include "tilewright/epilogue/checks.hpp"
#include "tilewright/moe/routes.hpp"

namespace tilewright::ops::aicore {
namespace {

using detail::Card;
using detail::require;
using detail::require_ok;
using detail::Team;

bool has_experts(Collective collective) {
  return collective >= Collective::all_to_all_grouped_matmul;
}

void convert_weights(Collective collective, const Rank& rank, const Settings& settings,
                     Card& card) {
  require(has_experts(collective) || rank.w.size() == 1, "w has ", rank.w.size(),
          " matrices; it must be one");
  for (const LinearWeights& own : rank.w) {
    require_ok(linear_shape(rank.x.layout(), own.layout()).status());
    if (own.packed() == nullptr)
      require_ok(tilewright::detail::check_array("w", own.plain(),
                                                 tilewright::detail::Kinds::floats_or_bytes));
    card.weights.push_back(detail::chip_weights(ops::detail::view_of(own), settings));
    const DType codes = card.weights.back().codes.dtype();
    require(is_element(rank.x.dtype())
                ? is_element(codes) || own.packed() != nullptr
                : rank.x.dtype() == DType::i8 && codes == DType::i8 && own.packed() == nullptr,
            "x is ", name_of(rank.x.dtype()), " and w is ", name_of(codes),
            "; both must be floats, or plain int8");
  }
  if (has_experts(collective)) card.counts.assign(rank.counts.begin(), rank.counts.end());
}

Team team_of(Collective collective, std::span<const Rank> ranks, const Settings& settings) {
  Team team{collective};
  Index experts = 0;
  for (const Rank& rank : ranks) {
    require(rank.moe.has_value() == (collective == Collective::moe),
            "only moe takes a MoE's arguments, and it needs them");
    if (rank.moe) experts += rank.moe->weights.gate_up.count();
  }
  for (const Rank& rank : ranks) {
    require_ok(tilewright::detail::check_array(
        "x", rank.x,
        rank.moe ? tilewright::detail::Kinds::floats : tilewright::detail::Kinds::floats_or_bytes));
    require_ok(tilewright::detail::check_rank("x", rank.x.layout(), 2, "[rows, size]"));
    Card& card = team.cards.emplace_back(Card{rank.x});
    if (!rank.moe) {
      convert_weights(collective, rank, settings, card);
      continue;
    }
    const auto& [weights, ids, shares, options] = *rank.moe;
    require_ok(tilewright::detail::check_route_shapes({ids, shares}, rank.x.rows()));
    card.network = detail::Network::of(weights, options, settings);
    card.routes.emplace(ids, shares, experts);
  }
  return team;
}

/// Checks a MoE's weights and options, as the CPU does for tokens that go to no expert.
void check_moe(const Rank& rank) {
  const MoeWeights& weights = rank.moe->weights;
  const Matrix<const Index>& ids = rank.moe->topk_ids;
  const FfnOptions& options = rank.moe->options;
  const Index none = -1;
  const Matrix<const Index> nowhere(
      &none, Layout(mode(ids.rows(), Index{0}), mode(ids.columns(), Index{0})));
  require(options.activations == ActivationFormat::automatic ||
              options.activations == ActivationFormat::floating,
          "the activations of a distributed operator on chips stay as they are");
  if (weights.gate_up.count() > 0)
    return detail::check_as_on_cpu([&] {
      return ops::moe(rank.x, weights, nowhere, rank.moe->topk_weights, rank.out, options);
    });
  if (options.norm) require_ok(options.norm->check(rank.x, rank.out));
  if (options.residual)
    require_ok(tilewright::detail::check_operand_shape({"residual", *options.residual},
                                                       rank.out.layout()));
}

/// The terms apply where the output's rows are. Only before an all-to-all do all but the residual
/// apply at the site, where the experts' own arrays are.
void add_terms(Collective collective, const Rank& rank, Card& card) {
  const bool returns = collective == Collective::grouped_matmul_all_to_all;
  std::optional<AnyArray> bias = rank.bias;
  if (has_experts(collective) && bias && bias->layout().rank() == 2)
    bias = bias->with_layout(bias->layout().with_axis(1));
  epilogue::Program terms;
  epilogue::Program residual;
  ops::detail::ProgramBuilder builder(terms);
  builder.add_array("bias", bias);
  builder.activate(rank.activation);
  if (!returns) builder.add_array("residual", rank.residual);
  builder.finish_with(rank.epilogue);
  if (returns) ops::detail::ProgramBuilder(residual).add_array("residual", rank.residual);

  ArrayLayout whole = rank.out.layout();
  if (returns) whole.set(1, 1, 0);
  if (has_experts(collective)) whole.set(2, std::ssize(rank.w), 0);
  const std::array inputs{epilogue::Operand{"x", rank.x}};
  require_ok(terms.status());
  require(terms.products() == 1, "the epilogue reads 2 products; it must read 1");
  for (const epilogue::Operand& own : terms.operands())
    require(!own.written || !has_experts(collective),
            "with experts, an epilogue on chips cannot store");
  require_ok(tilewright::detail::check_epilogue(terms, rank.out, whole, inputs));
  require_ok(tilewright::detail::check_epilogue(residual, rank.out, rank.out.layout(), inputs));
  (collective < Collective::all_gather_matmul ? card.at_home : card.at_site) =
      detail::formula_of(terms);
  if (returns) card.at_home = detail::formula_of(residual);
}

}  // namespace

Result<Collective> parse_collective(std::string_view name) {
  const auto* const found = std::ranges::find(collective_names, name);
  if (found != collective_names.end())
    return static_cast<Collective>(found - collective_names.begin());
  std::string known;
  for (const std::string_view own : collective_names)
    known.append(known.empty() ? "" : ", ").append(own);
  return invalid_value("operator is '", name, "'; it must be one of ", known);
}

Result<std::vector<ArrayLayout>> distributed_shapes(Collective collective,
                                                    std::span<const Rank> ranks) {
  return tilewright::detail::catching_refusal([&]() -> Result<std::vector<ArrayLayout>> {
    return team_of(collective, ranks, {}).shapes();
  });
}

Result<Run> distributed(Collective collective, std::span<const Rank> ranks,
                        const Settings& settings) {
  return tilewright::detail::catching_refusal([&] {
    Team team = team_of(collective, ranks, settings);
    const std::vector<ArrayLayout> shapes = team.shapes();
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      const Rank& rank = ranks[i];
      require_ok(tilewright::detail::check_shaped("out", rank.out, shapes[i]));
      require(rank.out.dtype() == ranks[0].out.dtype(), "every rank's out must have one type");
      require_ok(tilewright::detail::check_output("out", rank.out, {{"x", rank.x}}));
      team.cards[i].out = rank.out;
      rank.moe ? check_moe(rank) : add_terms(collective, rank, team.cards[i]);
    }
    Settings exact = settings;
    exact.communication.exact = true;
    return team.run(exact);
  });
}

Result<Run> simulate(const DistributedProblem& problem, const Settings& settings) {
  return tilewright::detail::catching_refusal([&] {
    const auto& [collective, shape, ranks, routing, types] = problem;
    detail::require_sizes({{"m", shape.m}, {"n", shape.n}, {"k", shape.k}});
    require(ranks >= 2 && ranks <= tilewright::aicore::Links::most_cards, "ranks is ", ranks,
            "; it must be from 2 to ", tilewright::aicore::Links::most_cards);
    require(routing.experts >= 1 && routing.experts <= 1024, "experts is ", routing.experts,
            "; it must be from 1 to 1024");
    require(has_experts(collective) || routing.experts == 1,
            "only the all-to-all operators and moe have experts");
    require(is_element(types.dtype) || (types.dtype == DType::i8 && types.weights.empty()), "x is ",
            name_of(types.dtype),
            "; for a distributed operator it must be floats, or int8 with plain weights");
    require(types.activations == ActivationFormat::automatic ||
                types.activations == ActivationFormat::floating,
            "the activations of a distributed operator on chips stay as they are");
    const Index all = ranks * routing.experts;
    detail::Placeholders arrays;
    Team team{collective};
    for (Index rank = 0; rank < ranks; ++rank) {
      Card& card =
          team.cards.emplace_back(Card{arrays.array("x", types.dtype, {shape.m, shape.k})});
      if (collective == Collective::moe) {
        card.network = detail::Network::placeholder(
            arrays, {shape.m, shape.k, shape.n, true, routing, types}, settings);
        card.routes = detail::SortedRoutes::even(arrays, shape.m, {all, routing.top_k},
                                                 rank * routing.experts);
        continue;
      }
      for (Index expert = 0; expert < routing.experts; ++expert)
        card.weights.push_back(arrays.weights(types, shape.n, shape.k, settings));
      // Each rank begins at its own experts, so that every site gets M rows too.
      for (Index expert = 0; expert < all && has_experts(collective); ++expert)
        card.counts.push_back(
            even_part(shape.m, all, (expert + all - rank * routing.experts) % all).size);
    }
    const std::vector<ArrayLayout> shapes = team.shapes();
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      Card& card = team.cards[i];
      card.out = arrays.array("out", detail::result_type(types),
                              {shapes[i].extent(1), shapes[i].extent(0)});
      if (settings.epilogue != nullptr) {
        require(collective != Collective::moe, "moe takes no epilogue");
        const std::vector<LinearWeights> experts(card.weights.size(), card.x);
        add_terms(collective,
                  {.x = card.x, .w = experts, .epilogue = settings.epilogue, .out = card.out},
                  card);
      }
    }
    return team.run(detail::without_arithmetic(settings));
  });
}

}  // namespace tilewright::ops::aicore
