#pragma once

#include "tilewright/comm/channel.hpp"

namespace tilewright::comm::detail {

/// How the ranks learn that they are making the same call, before any of them acts on another's
/// data. Each sends everyone a Statement. If these differ, every rank sees it, and so the call ends
/// everywhere with the channels still in step.
class Agreement {
 public:
  static constexpr Index most_numbers = 8192 + 8;

  struct Statement {
    Index count;  ///< Of the numbers, which follow it. -1 if the text is why it refuses.
    FixedText<496> text;
  };

  static constexpr Channel::Size channel_size{
      round_up(bytes_of<Statement> + most_numbers * bytes_of<Index>, cache_line_bytes), 1};

  Agreement(Transport& transport, Index offset, int first_flag)
      : transport_(transport), channel_(transport, channel_size, offset, first_flag) {}

  /// Says, without waiting for the others, which call this rank makes.
  Status propose(std::string_view call, std::span<const Index> numbers = {}) {
    return state(call, std::ssize(numbers), numbers);
  }

  /// In place of `propose` and `hear`.
  Status refuse(std::string_view why) {
    TILEWRIGHT_TRY(state(why, -1, {}));
    return channel_.release();
  }

  /// Waits for the others' statements. If they agree with this rank's, `take` is given each rank's
  /// numbers in turn.
  Status collect(FunctionRef<void(std::span<const Index>)> take) {
    TILEWRIGHT_TRY(channel_.await());
    Status verdict = compare();
    for (int rank = 0; verdict.ok() && rank < transport_.size(); ++rank)
      take({reinterpret_cast<const Index*>(&of(rank) + 1),
            static_cast<std::size_t>(of(rank).count)});
    TILEWRIGHT_TRY(channel_.release());
    return verdict;
  }

 private:
  const Statement& of(int rank) const {
    return *reinterpret_cast<const Statement*>(channel_.message_from(rank));
  }

  Status state(std::string_view text, Index count, std::span<const Index> numbers) {
    const Result<std::byte*> stage = channel_.claim();
    TILEWRIGHT_TRY(stage.status());
    auto* const statement = reinterpret_cast<Statement*>(*stage);
    statement->count = count;
    statement->text.assign(text);
    std::ranges::copy(numbers, reinterpret_cast<Index*>(statement + 1));
    const Range message{0, bytes_of<Statement> + std::ssize(numbers) * bytes_of<Index>};
    return channel_.publish([&](int /*peer*/) { return message; });
  }

  Status compare() const {
    const std::string_view own = of(transport_.rank()).text.view();
    std::vector<int> others;
    for (int rank = 0; rank < transport_.size(); ++rank) {
      const std::string_view theirs = of(rank).text.view();
      if (of(rank).count < 0) return comm_error("rank ", rank, " refused its arguments: ", theirs);
      if (theirs != own) others.push_back(rank);
    }
    if (others.empty()) return {};
    return comm_error(name_ranks(others), " made another call than rank ", transport_.rank(),
                      ". Rank ", others.front(), " called ", of(others.front()).text.view(),
                      "; this one called ", own);
  }

  Transport& transport_;
  Channel channel_;
};

}  // namespace tilewright::comm::detail
