#include "printer.hpp"

#include <set>

namespace tilewright::aicore::pto {
namespace {

/// The nested regions that are being printed. Each value is defined once, outside the loops that
/// it does not depend on, and just before its first use.
class Regions {
 public:
  struct Value {
    std::string name;
    std::size_t depth = 0;
    std::optional<Index> number{};
    bool is_condition = false;
  };

  Value constant(Index number) { return {{}, 0, number}; }

  std::string name_of(const Value& value, bool is_i64 = false) {
    if (!value.number) {
      const Value index = as_index(value);
      return is_i64 ? define(index.depth, index.name.substr(1) + "_i64",
                             "arith.index_cast " + index.name + " : index to i64")
                          .name
                    : index.name;
    }
    std::string name =
        joined(*value.number < 0 ? "%minus" : "%c", std::abs(*value.number), is_i64 ? "_i64" : "");
    constants_.emplace(is_i64, *value.number, name);
    return name;
  }

  /// `depth` is that of the innermost operand.
  Value define(std::size_t depth, const std::string& name, const std::string& expression) {
    for (std::size_t outer = 0; outer < open_.size(); ++outer) {
      const auto& known = open_[outer].values;
      if (const auto found = known.find(expression); found != known.end())
        return {found->second, outer};
    }
    while (depth + 1 < open_.size() && !open_[depth + 1].is_loop) ++depth;
    const std::string own = unique(name);
    open_[depth].values[expression] = own;
    line(depth, own + " = " + expression);
    return {own, depth};
  }

  /// `operation` is one of arith's on two indices.
  Value compute(const std::string& name, std::string_view operation, const Value& x,
                const Value& y) {
    const Index neutral = operation == "muli" ? 1 : 0;
    if (operation == "muli" && (x.number == 0 || y.number == 0)) return constant(0);
    if (operation == "addi" || operation == "muli") {
      if (x.number == neutral) return y;
      if (y.number == neutral) return x;
    }
    Value result =
        define(std::max(x.depth, y.depth), name,
               joined("arith.", operation, " ", name_of(x), ", ", name_of(y), " : index"));
    result.is_condition = operation.starts_with("cmpi");
    return result;
  }

  std::string unique(const std::string& name) {
    std::string own = "%" + name;
    for (int number = 2; !names_.insert(own).second; ++number) own = joined("%", name, "_", number);
    return own;
  }

  std::size_t depth() const { return open_.size() - 1; }

  void line(std::size_t depth, std::string_view text) {
    open_[depth].text += joined(std::string(text.empty() ? 0 : 2 * depth + 6, ' '), text, "\n");
  }

  void open(bool is_loop) { open_.push_back({is_loop}); }

  /// The head comes after whatever the region needed from outside.
  void close(std::span<const std::string> head) {
    const std::string body = std::move(open_.back().text);
    open_.pop_back();
    for (const std::string& one : head) line(depth(), one);
    open_.back().text += body;
    line(depth(), "}");
  }

  std::string text() && {
    const std::string body = std::exchange(open_[0].text, {});
    for (const auto& [is_i64, number, name] : constants_)
      line(0, joined(name, " = arith.constant ", number, is_i64 ? " : i64" : " : index"));
    return open_[0].text + "\n" + body;
  }

 private:
  struct Region {
    bool is_loop = false;
    std::string text{};
    std::map<std::string, std::string> values{};  // By their expressions.
  };

  Value as_index(const Value& value) {
    if (!value.is_condition) return value;
    return define(value.depth, "times",
                  joined("arith.select ", value.name, ", ", name_of(constant(1)), ", ",
                         name_of(constant(0)), " : index"));
  }

  std::vector<Region> open_{1};
  std::set<std::string> names_;
  std::set<std::tuple<bool, Index, std::string>> constants_;
};

class Printer : Regions {
 public:
  Printer(const Outline& outline, const Variables& variables, const Vocabulary& vocabulary)
      : outline_(outline), variables_(variables), vocabulary_(vocabulary) {}

  std::string print(Side side, std::span<const std::string> parameters) && {
    for (const std::string& name : parameters) unique(name);
    const auto id = [&](const std::string& name, const char* operation) {
      const Value wide = define(0, name + "_i64", operation);
      return define(0, name, "arith.index_cast " + wide.name + " : i64 to index");
    };
    line(0, "// This core's record in the tiling data");
    Value core = id("group", "pto.get_block_idx");
    if (side == vector_side) {
      const Value first = compute("first_core", "muli", core, constant(2));
      core = compute("core", "addi", first, id("member", "pto.get_subblock_idx"));
    }
    load_record(0, load("records", {"%tiling"}, side), core);
    print_body(0);
    return joined("    pto.section.", side == cube_side ? "cube" : "vector", " {\n",
                  std::move(*this).text(), "    }\n");
  }

 private:
  Value load(const std::string& name, const Value& record, Index word) {
    return define(record.depth, name,
                  joined("pto.load ", record.name, "[", name_of(constant(word)),
                         "] : !pto.ptr<index>, index -> index"));
  }

  void load_record(int site, const Value& records, const Value& number) {
    const std::vector<int>& stored = variables_.of_site(site).stored;
    const Value skipped = compute("skipped", "muli", number, constant(std::ssize(stored)));
    const Value start = compute("start", "addi", records, skipped);
    const Value record = define(
        depth(), "record",
        "pto.addptr %tiling, " + name_of(start) + " : !pto.ptr<index>, index -> !pto.ptr<index>");
    for (const int own : stored)
      stored_[own] = load(variables_[own].name, record, variables_[own].offset);
  }

  Value value_of(int number) {
    return stored_.contains(number) ? stored_[number] : evaluate(variables_[number]);
  }

  Value evaluate(const Variable& own) {
    using enum Variable::Rule;
    const std::string& name = own.name;
    if (own.rule == Variable::Rule::constant) return Regions::constant(own.offset);
    const auto number = [&](Index value) { return Regions::constant(value); };
    const auto scaled = [&](const Value& value) {
      return compute(name, "addi",
                     compute(own.offset == 0 ? name : "scaled", "muli", value, number(own.scale)),
                     number(own.offset));
    };
    Value x = value_of(own.source);
    if (own.rule == invariant) return x;
    if (own.rule == affine) return scaled(x);

    const Value& turn = turns_.at(own.site);
    if (own.rule <= between) {
      const std::string runs = "runs_" + name.substr(0, name.rfind("_count"));
      Value first = compute(runs, own.rule == until ? "cmpi slt," : "cmpi sge,", turn, x);
      if (own.rule != between) return first;
      const Value second = compute(runs, "cmpi slt,", turn, value_of(own.source + 1));
      return {
          define(turn.depth, runs, joined("arith.andi ", first.name, ", ", second.name, " : i1"))
              .name,
          turn.depth,
          {},
          true};
    }
    const Value done = compute(own.rule == linear && x.number == 0 ? name : "done", "muli", turn,
                               number(own.step));
    if (own.rule == linear) return compute(name, "addi", x, done);
    if (own.rule == clipped)
      return compute(name, "minsi", compute("rest", "subi", x, done), number(own.step));
    return scaled(compute(own.offset == 0 && own.scale == 1 ? name : "stage", "remsi",
                          compute("count", "addi", x, done), number(own.period)));
  }

  void print_site(int site) {
    const SiteVariables& own = variables_.of_site(site);
    if (own.is_absent) return;
    Value count = value_of(own.count);
    std::vector<std::string> head = comment_of(site);
    if (count.number == 1 && !own.repeats) {
      for (const std::string& one : head) line(depth(), one);
      return print_run(site);
    }
    if (own.repeats) {
      const Value& turn = turns_[site] = {unique(outline_[site].name), depth() + 1};
      head.push_back(joined("scf.for ", turn.name, " = ", name_of(constant(0)), " to ",
                            name_of(count), " step ", name_of(constant(1)), " {"));
    } else {
      if (!count.is_condition)
        count = compute("runs_" + outline_[site].name, "cmpi ne,", count, constant(0));
      head.push_back("scf.if " + count.name + " {");
    }
    open(own.repeats);
    print_run(site);
    close(head);
  }

  void print_run(int site) {
    const SiteVariables& own = variables_.of_site(site);
    if (!own.stored.empty())
      load_record(site, value_of(own.records), own.repeats ? turns_.at(site) : constant(0));
    print_body(site);
  }

  void print_choice(int site) {
    const Value kind = value_of(variables_.of_site(site).kind);
    for (Index place = 0; const int child : outline_[site].children) {
      std::vector<std::string> head = comment_of(child);
      const Value is_chosen = compute(joined("is_kind_", place), "cmpi eq,", kind, constant(place));
      head.push_back("scf.if " + is_chosen.name + " {");
      open(false);
      print_run(child);
      close(head);
      ++place;
    }
  }

  /// A long title is broken after its commas.
  std::vector<std::string> comment_of(int site) const {
    constexpr std::size_t width = 100;
    if (!outline_[site].is_section) return {};
    std::string_view title = vocabulary_.text(outline_[site].text);
    title.remove_prefix(outline_[site].name.size() + 1);
    std::vector<std::string> lines{""};
    for (; !title.empty(); title.remove_prefix(lines.back().size() - 2)) {
      const std::size_t comma = title.size() > width ? title.rfind(',', width) : title.npos;
      lines.push_back(joined("//", title.substr(0, comma == title.npos ? comma : comma + 1)));
    }
    return lines;
  }

  void print_body(int site) {
    if (outline_[site].form == Form::choice) return print_choice(site);
    for (const int child : outline_[site].children) print_site(child);
    if (outline_[site].is_section) return;

    std::vector<std::string> holes;
    std::string_view text = vocabulary_.text(outline_[site].text);
    std::size_t at = 0;
    for (const int hole : variables_.of_site(site).holes) {
      at = text.find('$', at) + 1;
      holes.push_back(name_of(value_of(hole), text[at] == '!'));
    }
    std::map<std::string_view, std::string> locals;
    for (auto hole = holes.cbegin(); !text.empty(); text.remove_prefix(text.find('\n') + 1)) {
      const std::string_view own = text.substr(0, text.find('\n'));
      if (!own.starts_with('%')) {
        line(depth(), filled(own, hole, locals));
        continue;
      }
      const std::string_view local = own.substr(0, own.find(" = "));
      const std::string name(local.substr(1, name_length(local.substr(1))));
      locals[local] =
          define(depth(), name, filled(own.substr(local.size() + 3), hole, locals)).name;
    }
  }

  /// Replaces a line's holes, and the names that its statement has defined.
  std::string filled(std::string_view text, std::vector<std::string>::const_iterator& hole,
                     const std::map<std::string_view, std::string>& locals) {
    std::string result;
    for (std::size_t at = 0; (at = text.find_first_of("$%")) != std::string_view::npos;) {
      result += text.substr(0, at);
      text.remove_prefix(at);
      std::size_t length = text.starts_with("$!") ? 2 : 1;
      length += name_length(text.substr(length));
      const bool is_local = text.substr(length).starts_with('#');
      if (is_local) length += 1 + name_length(text.substr(length + 1));
      const std::string_view word = text.substr(0, length);
      if (word.starts_with("%c") && word.size() > 2 &&
          word.find_first_not_of("0123456789", 2) == std::string_view::npos)
        name_of(constant(std::stoll(std::string(word.substr(2)))));
      result += text[0] == '$' ? *hole++ : is_local ? locals.at(word) : std::string(word);
      text.remove_prefix(length);
    }
    return result.append(text);
  }

  const Outline& outline_;
  const Variables& variables_;
  const Vocabulary& vocabulary_;
  std::map<int, Value> stored_;
  std::map<int, Value> turns_;  // The counter of each site that is a loop.
};

}  // namespace

std::string print_side(Side side, const Outline& outline, const Variables& variables,
                       const Vocabulary& vocabulary, std::span<const std::string> parameters) {
  return Printer(outline, variables, vocabulary).print(side, parameters);
}

}  // namespace tilewright::aicore::pto
