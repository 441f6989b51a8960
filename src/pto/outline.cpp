#include "outline.hpp"

namespace tilewright::aicore::pto {
namespace {

using TokenKind = Code::Token::Kind;

/// The texts that follow each other in a section. A repeated one is listed once.
using Sequence = std::vector<int>;

bool is_ordered(Form form) { return form == Form::sequence || form == Form::fenced; }

/// Returns a shortest sequence that has both in their order.
Sequence interleaved(const Sequence& x, const Sequence& y) {
  // Of the rest of x from i on, and of y from j on.
  std::vector common(x.size() + 1, std::vector<int>(y.size() + 1));
  for (std::size_t i = x.size(); i-- > 0;) {
    for (std::size_t j = y.size(); j-- > 0;)
      common[i][j] =
          x[i] == y[j] ? common[i + 1][j + 1] + 1 : std::max(common[i + 1][j], common[i][j + 1]);
  }
  Sequence both;
  for (std::size_t i = 0, j = 0; i < x.size() || j < y.size();) {
    const bool has_both = i < x.size() && j < y.size();
    if (has_both && x[i] == y[j])
      ++j;
    else if (i == x.size() || (has_both && common[i][j + 1] > common[i + 1][j])) {
      both.push_back(y[j++]);
      continue;
    }
    both.push_back(x[i++]);
  }
  return both;
}

/// What the sections of each title hold. The root has the title -1.
class Contents {
 public:
  void add(const Code& code) {
    constexpr std::size_t longest = 512;
    std::vector<std::pair<int, Sequence>> open{{-1, {}}};
    const auto close = [&] {
      seen_[open.back().first].insert(std::move(open.back().second));
      open.pop_back();
    };
    for (const auto [kind, text, form] : code.tokens) {
      if (kind == TokenKind::end_section) {
        close();
        continue;
      }
      Sequence& own = open.back().second;
      if (own.empty() || own.back() != text) own.push_back(text);
      if (own.size() > longest)
        refuse("the kernel has over ", longest,
               " instructions in a row; a main loop of your own must begin a Core::section in each "
               "turn of its loops");
      if (kind != TokenKind::begin_section) continue;
      open.emplace_back(text, Sequence{});
      forms_[text] = form;
    }
    close();
    for (const auto& [title, texts] : code.spares) seen_[title].insert(texts);
  }

  bool is_section(int text) const { return seen_.contains(text); }

  Form form_of(int title) const { return forms_.at(title); }

  /// The longest sequences come first, as they say the most about the order.
  Sequence of(int title) const {
    std::vector<Sequence> all(seen_.at(title).begin(), seen_.at(title).end());
    if (!is_ordered(form_of(title))) {
      std::set<int> texts;
      for (const Sequence& one : all) texts.insert(one.begin(), one.end());
      return {texts.begin(), texts.end()};
    }
    std::ranges::stable_sort(all, std::greater(), &Sequence::size);
    Sequence merged;
    for (const Sequence& one : all) merged = interleaved(merged, one);
    return merged;
  }

 private:
  std::map<int, std::set<Sequence>> seen_;
  std::map<int, Form> forms_{{-1, Form::sequence}};
};

std::vector<std::string> holes_of(std::string_view text) {
  std::vector<std::string> names;
  for (std::size_t at = 0; (at = text.find('$', at)) != std::string_view::npos;) {
    at += text[at + 1] == '!' ? 2 : 1;
    names.emplace_back(text.substr(at, name_length(text.substr(at))));
  }
  return names;
}

/// A statement is named for its last operation, and a set or a wait for its flag.
Site statement_site(int number, std::string_view text) {
  Site site{number, false, {}, holes_of(text)};
  const std::size_t line = text.rfind("\npto.t");
  const std::string_view rest =
      text.substr(line == std::string_view::npos ? text.find("pto.") : line + 1);
  site.name = rest.substr(4, rest.find_first_of(" [(") - 4);
  std::ranges::replace(site.name, '.', '_');
  if (site.name.find("wait") != std::string::npos) site.name = "wait_" + site.holes.front();
  if (site.name.starts_with("set_")) site.name = "set_" + site.holes.front();
  return site;
}

}  // namespace

Outline::Outline(std::span<const Code> cores, const Vocabulary& vocabulary) : sites_(1) {
  constexpr int most_sites = 1 << 14;
  Contents contents;
  for (const Code& code : cores) contents.add(code);
  for (int site = 0; site < size(); ++site) {
    if (!nth(sites_, site).is_section) continue;
    if (size() > most_sites) refuse("a section of the kernel lies within one of the same title");
    for (const int text : contents.of(nth(sites_, site).text)) {
      nth(sites_, site).children.push_back(size());
      const std::string& own = vocabulary.text(text);
      if (!contents.is_section(text)) {
        sites_.push_back(statement_site(text, own));
        continue;
      }
      const Form form = contents.form_of(text);
      sites_.push_back(
          {.text = text,
           .name = own.substr(0, name_length(own)),
           .form = form,
           .has_records = form == Form::any_order || nth(sites_, site).form == Form::choice});
    }
  }
}

std::optional<std::vector<Runs>> Outline::follow(std::span<const Code> cores) const {
  std::vector<Runs> all(sites_.size());
  for (int site = 0; site < size(); ++site) nth(all, site).holes.resize((*this)[site].holes.size());

  // Each open section, and its children that may still run.
  std::vector<std::pair<int, std::span<const int>>> open;
  const auto enter = [&](int site) {
    open.emplace_back(site, (*this)[site].children);
    if ((*this)[site].form == Form::choice) return;
    for (const int child : open.back().second)
      nth(all, child).by_parent.push_back({nth(all, child).count, 0});
  };
  for (const Code& code : cores) {
    ++all[0].count;
    all[0].examples.insert(code.example);
    enter(0);
    for (auto value = code.values.begin(); const auto& token : code.tokens) {
      if (token.kind == TokenKind::end_section) {
        open.pop_back();
        continue;
      }
      auto& [section, rest] = open.back();
      const auto found =
          std::ranges::find(rest, token.text, [&](int site) { return (*this)[site].text; });
      if (found == rest.end()) return std::nullopt;
      const Form form = (*this)[section].form;
      Runs& runs = nth(all, *found);
      ++runs.count;
      const bool is_first = form == Form::choice || ++runs.by_parent.back().size == 1;
      (is_first ? runs.examples : runs.repeating_examples).insert(code.example);
      if (form == Form::choice) nth(all, section).chosen.push_back(found - rest.begin());
      if (form != Form::any_order) rest = {form == Form::choice ? rest.end() : found, rest.end()};
      for (Column& hole : runs.holes) hole.push_back(*value++);
      if (token.kind == TokenKind::begin_section) enter(*found);
    }
    open.pop_back();
  }
  return all;
}

}  // namespace tilewright::aicore::pto
