#include "functions.hpp"

namespace tilewright::aicore::pto {
namespace {

using detail::Broadcasts;

/// Returns the broadcasts that show in one operation.
Broadcasts seen_broadcasts(const Transcript::Operation& operation) {
  Broadcasts all{};
  const Tile& result = operation.writes[0];
  for (std::size_t i = 0; i < all.size(); ++i) {
    const Tile& own = operation.reads[i + 1];
    if (!own.empty()) all[i] = {own.rows() < result.rows(), own.columns() < result.columns()};
  }
  return all;
}

}  // namespace

void Functions::add(const Transcript& example) {
  std::set<std::uint32_t> numbers;
  for (const Transcript::Operation& operation : example.operations) {
    for (const std::optional<f32>& number : operation.modifiers.numbers) {
      if (number) numbers.insert(std::bit_cast<std::uint32_t>(*number));
    }
    if (operation.modifiers.step < 0) continue;
    Broadcasts& known = broadcasts_[operation.modifiers.step];
    const Broadcasts own = seen_broadcasts(operation);
    for (std::size_t i = 0; i < own.size(); ++i)
      known[i] = {known[i][0] || own[i][0], known[i][1] || own[i][1]};
  }
  for (const std::uint32_t bits : numbers) ++numbers_[bits];
  ++examples_;
}

Broadcasts Functions::broadcasts_of(const Transcript::Operation& operation) const {
  const auto found = broadcasts_.find(operation.modifiers.step);
  const Broadcasts known =
      found != broadcasts_.end() ? found->second : operation.modifiers.broadcasts;
  const Broadcasts own = seen_broadcasts(operation);
  for (std::size_t i = 0; i < own.size(); ++i) {
    if ((own[i][0] && !known[i][0]) || (own[i][1] && !known[i][1]))
      refuse("an input of ", operation.name, " is repeated, and the kernel's is not");
  }
  return known;
}

bool Functions::is_literal(f32 number) const {
  const auto found = numbers_.find(std::bit_cast<std::uint32_t>(number));
  return number == 0 || number == 1 || (found != numbers_.end() && 4 * found->second >= examples_);
}

}  // namespace tilewright::aicore::pto
