#include "variables.hpp"

namespace tilewright::aicore::pto {

/// Works from the innermost sites outwards. Each hands the sources of its rules to its section, as
/// variables of that. They are numbered as they arise, which is the same order for any runs.
class Variables::Solver {
  using Role = Variable::Role;
  using Rule = Variable::Rule;

 public:
  /// If `known` has no variables yet, it chooses their rules.
  Solver(Variables known, const Outline& outline, std::vector<Runs> runs, std::vector<Index>& data)
      : result(std::move(known)),
        learns_(result.sites_.empty()),
        outline_(outline),
        runs_(std::move(runs)),
        members_(runs_.size()),
        data_(data) {
    result.sites_.resize(runs_.size());
    for (int site = 0; site < outline.size(); ++site) {
      if (!nth(runs_, site).repeating_examples.empty()) repeating_texts_.insert(outline[site].text);
      has_choices_ |= outline[site].form == Form::choice;
    }
  }

  /// Returns where the records of each run's loop begin, or nothing if a rule does not hold.
  std::optional<Column> solve(int site, int parent) {
    Runs& runs = nth(runs_, site);
    SiteVariables& own = nth(result.sites_, site);
    own.holes.clear();
    for (std::size_t i = 0; i < runs.holes.size(); ++i)
      own.holes.push_back(declare({outline_[site].holes[i], Role::number, site, is_rare(site)},
                                  std::move(runs.holes[i])));
    const auto is_solved = [&](int child) { return solve_child(child, site); };
    if (outline_[site].form == Form::choice
            ? !solve_choice(site)
            : !std::ranges::all_of(outline_[site].children, is_solved))
      return std::nullopt;
    if (learns_) choose_rules(site, parent);
    if (!check_within(site) || !hand_sources(site, parent)) return std::nullopt;
    return store_records(site);
  }

  Variables result;

 private:
  /// A rule must hold in this many examples to be trusted for other shapes.
  static constexpr std::size_t enough_examples = 30;

  bool is_rare(int site) const { return nth(runs_, site).examples.size() < enough_examples; }
  Variable& variable(int number) { return nth(result.variables_, number); }
  Column& column(int number) { return nth(columns_, number); }

  int declare(const Variable& own, Column values) {
    if (learns_) result.variables_.push_back(own);
    columns_.push_back(std::move(values));
    return nth(members_, own.site).emplace_back(static_cast<int>(columns_.size()) - 1);
  }

  bool solve_child(int child, int site) {
    const Runs& runs = nth(runs_, child);
    SiteVariables& own = nth(result.sites_, child);
    const bool repeats = !runs.repeating_examples.empty();
    // Which flags a section needs depends on all that came before it, so no example is a guide.
    const bool is_unsure = is_rare(site) || outline_[site].form == Form::any_order ||
                           outline_[child].form == Form::any_order;
    if (learns_) {
      own.is_absent = runs.count == 0 && !is_unsure;
      // A rare site may do whatever the same text does elsewhere.
      own.repeats = repeats || (is_rare(child) && repeating_texts_.contains(outline_[child].text));
    }
    if (own.is_absent) return runs.count == 0;
    Column counts;
    for (const Range loop : runs.by_parent) counts.push_back(loop.size);
    const std::string& name = outline_[child].name;
    own.count = declare({name + "_count", Role::count, site, is_unsure}, std::move(counts));
    const std::optional<Column> records = solve(child, site);
    if (!records || (repeats && !own.repeats)) return false;
    if (own.stored.empty()) return true;
    Column firsts;
    for (const Range loop : runs.by_parent)
      firsts.push_back(loop.size > 0 ? nth(*records, loop.begin) : unused);
    own.records = declare({name + "_records", Role::pointer, site, true}, std::move(firsts));
    return true;
  }

  /// The children share one pointer, as only one of them runs.
  bool solve_choice(int site) {
    const std::vector<int>& children = outline_[site].children;
    std::vector<Column> records;
    for (const int child : children) {
      std::optional<Column> own = solve(child, site);
      if (!own) return false;
      std::ranges::reverse(records.emplace_back(std::move(*own)));
    }
    Column& chosen = nth(runs_, site).chosen;
    Column pointers;
    for (const Index kind : chosen) {
      pointers.push_back(nth(records, kind).back());
      nth(records, kind).pop_back();
    }
    const std::string& name = outline_[site].name;
    nth(result.sites_, site).kind = declare({name, Role::pointer, site, true}, std::move(chosen));
    const int pointer = declare({name + "_record", Role::pointer, site, true}, std::move(pointers));
    for (const int child : children) nth(result.sites_, child).records = pointer;
    return true;
  }

  /// Of variables that are affine in each other, the one with the smallest values stands for all.
  /// So a buffer's address follows from the id of its flag.
  void choose_rules(int site, int parent) {
    SiteVariables& all = nth(result.sites_, site);
    std::vector<std::tuple<bool, Index, Index, int>> order;
    std::vector<int> constants;
    for (const int number : nth(members_, site)) {
      const Summary summary(column(number));
      Variable& own = variable(number);
      // A tile program's buffers lie wherever there is room, which other shapes may change.
      const bool may_move =
          has_choices_ && own.name.ends_with("_address") && own.name != "scratch_address";
      if (own.is_rare || may_move || own.role == Role::pointer || summary.least != summary.most) {
        order.emplace_back(own.is_rare, -summary.uses, summary.most - summary.least, number);
        continue;
      }
      std::tie(own.rule, own.offset) = std::pair(Rule::constant, summary.least);
      constants.push_back(number);
    }
    std::ranges::sort(order);
    const bool gathers = all.repeats || outline_[site].has_records;
    std::vector<int> independent;
    for (const auto& [rare, uses, spread, number] : order) {
      if (outline_[site].form == Form::any_order ||
          (!relate(number, independent, gathers) && !follow_constant(number, constants)))
        independent.push_back(number);
    }
    // The outermost loops have few turns, so rules would save little there, and be little tested.
    const Runs& runs = nth(runs_, site);
    const bool has_rules = parent > 0 && runs.repeating_examples.size() >= enough_examples;
    for (const int number : independent) {
      Variable& own = variable(number);
      if (site != 0 && !gathers) {
        own.rule = Rule::invariant;
      } else if (const auto ruled = has_rules && !own.is_rare
                                        ? with_loop_rule(own, column(number), runs)
                                        : std::nullopt) {
        own = *ruled;
      } else {
        own.offset = std::ssize(all.stored);
        all.stored.push_back(number);
      }
    }
  }

  /// A rare variable is trusted to be constant if a common one of its name has the same value.
  bool follow_constant(int number, std::span<const int> constants) {
    Variable& own = variable(number);
    const Summary summary(column(number));
    const auto is_twin = [&](int other) {
      return variable(other).name == own.name && variable(other).offset == summary.least;
    };
    if (own.role == Role::pointer || summary.uses == 0 || summary.least != summary.most ||
        std::ranges::none_of(constants, is_twin))
      return false;
    std::tie(own.rule, own.offset) = std::pair(Rule::constant, summary.least);
    return true;
  }

  /// Variables of different names are related only in a record, where all of them have gathered.
  bool relate(int number, std::span<const int> others, bool any_name) {
    return std::ranges::any_of(others, [&](int other) {
      if (!any_name && variable(number).name != variable(other).name) return false;
      const auto related =
          with_affine_rule(variable(number), column(number), variable(other), column(other));
      if (!related || !unify(*related, column(number), column(other))) return false;
      (variable(number) = *related).source = other;
      return true;
    });
  }

  bool check_within(int site) {
    const auto is_unified = [&](int number) {
      const Variable& own = variable(number);
      return own.rule != Rule::affine || unify(own, column(number), column(own.source));
    };
    const auto keeps_its_value = [&](int number) {
      const Variable& own = variable(number);
      return own.rule != Rule::constant || std::ranges::all_of(column(number), [&](Index value) {
               return value == unused || value == own.offset;
             });
    };
    const std::vector<int>& members = nth(members_, site);
    return std::ranges::all_of(members, is_unified) &&
           std::ranges::all_of(members, keeps_its_value);
  }

  bool hand_sources(int site, int parent) {
    return std::ranges::all_of(nth(members_, site), [&](int number) {
      const Variable own = variable(number);
      if (own.rule < Rule::invariant) return true;
      auto sources = fit(own, std::exchange(column(number), {}), nth(runs_, site));
      if (!sources) return false;
      const auto hand = [&](const std::string& name, Role role, Column& values) {
        return declare({name, role, parent, own.is_rare}, std::move(values));
      };
      const std::string stem = own.name.substr(0, own.name.rfind("_count"));
      const int source = own.rule == Rule::invariant ? hand(own.name, own.role, sources->front())
                         : own.rule == Rule::until
                             ? hand(stem + "_until", Role::bound, sources->front())
                         : own.rule <= Rule::between
                             ? hand(stem + "_from", Role::bound, sources->front())
                             : hand((own.rule == Rule::clipped ? "all_" : "first_") + own.name,
                                    own.role, sources->front());
      if (own.rule == Rule::between) hand(stem + "_until", Role::bound, sources->back());
      variable(number).source = source;
      return true;
    });
  }

  /// The records of one loop lie in a row. Equal loops share theirs.
  Column store_records(int site) {
    const Runs& runs = nth(runs_, site);
    const std::vector<int>& stored = nth(result.sites_, site).stored;
    std::map<Column, Index> known;
    Column starts;
    Column words;
    const auto store = [&](Range loop) {
      words.clear();
      for (Index run = loop.begin; run < loop.end(); ++run) {
        for (const int number : stored) {
          const Index value = nth(column(number), run);
          words.push_back(value == unused ? 0 : value);
        }
      }
      const auto [found, is_new] = known.try_emplace(words, std::ssize(data_));
      if (is_new) data_.insert(data_.end(), words.begin(), words.end());
      starts.resize(static_cast<std::size_t>(loop.end()), found->second);
    };
    if (site == 0) store({0, runs.count});
    for (const Range loop : runs.by_parent) store(loop);
    while (std::ssize(starts) < runs.count) store({std::ssize(starts), 1});  // Those of a choice.
    for (const int number : nth(members_, site)) column(number) = {};
    return starts;
  }

  bool learns_;
  bool has_choices_ = false;
  const Outline& outline_;
  std::vector<Runs> runs_;
  std::vector<std::vector<int>> members_;  // Each site's variables.
  std::vector<Column> columns_;
  std::set<int> repeating_texts_;
  std::vector<Index>& data_;
};

Variables::Variables(const Outline& outline, std::vector<Runs> runs) {
  std::vector<Index> data;
  Solver solver({}, outline, std::move(runs), data);
  if (!solver.solve(0, -1)) refuse("the kernel's examples do not follow their own rules");
  *this = std::move(solver.result);
}

std::optional<Index> Variables::encode(const Outline& outline, std::vector<Runs> runs,
                                       std::vector<Index>& data) const {
  const std::optional<Column> records = Solver(*this, outline, std::move(runs), data).solve(0, -1);
  return records ? std::optional(records->front()) : std::nullopt;
}

}  // namespace tilewright::aicore::pto
