#include "rules.hpp"

namespace tilewright::aicore::pto {
namespace {

using Role = Variable::Role;
using Rule = Variable::Rule;

/// More than any loop's turns.
constexpr Index never = Index{1} << 30;

/// The source of a rule, and the variable after it.
using Sources = std::array<Index, 2>;

Index value_in_turn(const Variable& own, Sources sources, Index i) {
  const auto [x, y] = sources;
  switch (own.rule) {
    case Rule::from:
      return i >= x ? 1 : 0;
    case Rule::until:
      return i < x ? 1 : 0;
    case Rule::between:
      return x <= i && i < y ? 1 : 0;
    case Rule::ring:
      return own.offset + own.scale * ((x + own.step * i) % own.period);
    case Rule::linear:
      return x + own.step * i;
    case Rule::clipped:
      return std::min(own.step, x - own.step * i);
    default:
      return x;
  }
}

/// Returns the only sources with which a rule could give the values of one loop.
Sources sources_for(const Variable& own, std::span<const Index> values) {
  const auto find = [&](Index begin, const auto& is_wanted) {
    for (Index i = begin; i < std::ssize(values); ++i) {
      if (nth(values, i) != unused && is_wanted(nth(values, i))) return i;
    }
    return never;
  };
  const Index first = find(0, [](Index) { return true; });
  if (first == never) return {unused, unused};
  const Index value = nth(values, first);
  if (own.rule == Rule::until) return {find(0, std::logical_not()), unused};
  if (own.rule == Rule::from || own.rule == Rule::between) {
    const Index begin = value != 0 ? 0 : find(0, std::identity());
    return {begin, begin == never ? unused : find(begin, std::logical_not())};
  }
  if (own.rule == Rule::ring) {
    const Index place = (value - own.offset) / own.scale - own.step * first;
    return {(place % own.period + own.period) % own.period, unused};
  }
  if (own.rule == Rule::clipped) {
    const Index last = find(0, [&](Index size) { return size < own.step; });
    return {last == never ? own.step * std::ssize(values) : nth(values, last) + own.step * last,
            unused};
  }
  return {value - own.step * first, unused};
}

/// Returns the buffer of an address or a flag, and nothing for any other number.
std::string_view buffer_of(std::string_view name) {
  return name.ends_with("_address") || name.ends_with("_flag") ? name.substr(0, name.rfind('_'))
                                                               : "";
}

/// Returns the rules that might give a variable from its loop's counter, the simplest first.
std::vector<Variable> candidates(Variable own, const Column& column, const Runs& runs) {
  constexpr Index longest_ring = detail::Flag::ids;
  const Summary summary(column);
  std::vector<Variable> all;
  const auto add = [&](Rule rule, Index step = 0) {
    std::tie(own.rule, own.step) = std::pair(rule, step);
    all.push_back(own);
  };
  add(Rule::invariant);
  if (own.role == Role::count) {
    for (const Rule rule : {Rule::from, Rule::until, Rule::between}) add(rule);
  }
  if (own.role != Role::number || summary.grain == 0) return all;
  const auto is_evidence = [&](Range loop) {
    return loop.size > 1 && nth(column, loop.begin) != unused &&
           nth(column, loop.begin + 1) != unused;
  };
  // A ring of buffers looks linear until it wraps around.
  if (const auto loop = std::ranges::find_if(runs.by_parent, is_evidence);
      loop != runs.by_parent.end() && buffer_of(own.name).empty())
    add(Rule::linear, nth(column, loop->begin + 1) - nth(column, loop->begin));
  std::tie(own.offset, own.scale) = std::pair(summary.least, summary.grain);
  own.period = (summary.most - summary.least) / summary.grain + 1;
  for (Index step = 1; step < own.period && own.period <= longest_ring; ++step)
    add(Rule::ring, step);
  if (buffer_of(own.name).empty()) add(Rule::clipped, summary.most);
  return all;
}

}  // namespace

std::optional<std::array<Column, 2>> fit(const Variable& own, const Column& column,
                                         const Runs& runs) {
  std::array<Column, 2> columns;
  for (const Range loop : runs.by_parent) {
    const std::span values(column.begin() + loop.begin, column.begin() + loop.end());
    const Sources sources = sources_for(own, values);
    for (Index i = 0; i < loop.size; ++i) {
      if (nth(values, i) != unused && nth(values, i) != value_in_turn(own, sources, i))
        return std::nullopt;
    }
    columns[0].push_back(sources[0]);
    columns[1].push_back(sources[1]);
  }
  return columns;
}

std::optional<Variable> with_loop_rule(const Variable& own, const Column& column,
                                       const Runs& runs) {
  for (const Variable& candidate : candidates(own, column, runs)) {
    if (fit(candidate, column, runs)) return candidate;
  }
  return std::nullopt;
}

bool unify(const Variable& own, const Column& column, Column& source) {
  for (std::size_t i = 0; i < column.size(); ++i) {
    if (column[i] == unused) continue;
    const Index scaled = column[i] - own.offset;
    if (source[i] == unused ? scaled % own.scale != 0 : scaled != own.scale * source[i])
      return false;
  }
  for (std::size_t i = 0; i < column.size(); ++i) {
    if (column[i] != unused) source[i] = (column[i] - own.offset) / own.scale;
  }
  return true;
}

std::optional<Variable> with_affine_rule(Variable own, const Column& column, const Variable& other,
                                         const Column& source) {
  constexpr Index enough_runs = 64;
  if (own.role != other.role || own.role == Role::pointer ||
      (other.is_rare && own.name != other.name))
    return std::nullopt;
  // The rings of two buffers often keep in step, until some rare shape parts them.
  if (buffer_of(own.name) != buffer_of(other.name)) return std::nullopt;
  // A ring has so few stages that two places in it may well agree in a few examples.
  if (other.is_rare && !buffer_of(own.name).empty()) return std::nullopt;
  std::optional<std::size_t> first;
  std::optional<std::size_t> second;  // Its source differs from the first's.
  Index shared = 0;
  bool is_covered = true;
  for (std::size_t i = 0; i < column.size() && (shared < enough_runs || !second); ++i) {
    is_covered &= column[i] == unused || source[i] != unused;
    if (column[i] == unused || source[i] == unused) continue;
    ++shared;
    first = first.value_or(i);
    if (!second && source[i] != source[*first]) second = i;
  }
  std::tie(own.rule, own.scale, own.offset) = std::tuple(Rule::affine, 1, 0);
  if (own.name == other.name && first && column[*first] == source[*first] &&
      (is_covered || shared >= enough_runs))
    return own;
  if (own.is_rare || shared < enough_runs || !second) return std::nullopt;
  if (own.role != Role::number) return own;
  // Two places in a ring look affine only until one of them wraps around.
  if (!buffer_of(own.name).empty() && (own.name == other.name || Summary(source).grain != 1))
    return std::nullopt;
  own.scale = (column[*second] - column[*first]) / (source[*second] - source[*first]);
  own.offset = column[*first] - own.scale * source[*first];
  return own.scale > 0 ? std::optional(own) : std::nullopt;
}

}  // namespace tilewright::aicore::pto
