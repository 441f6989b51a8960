#pragma once

#include "tilewright/comm/channel.hpp"

namespace tilewright::comm::detail {

/// Checks that all ranks are making the same call, before any of them uses another's data. Each
/// rank sends a Statement to every rank. All therefore see a mismatch, and the call ends everywhere
/// with the channels still in step.
class Agreement {
 public:
  /// A statement has room for a count for each of 8192 experts, and a few sizes.
  static constexpr Index most_numbers = 8192 + 8;

  /// Describes one rank's call. In a message, `count` numbers follow it.
  struct Statement {
    Index count;  ///< It is -1 if the rank refuses the call, and `text` then says why.
    FixedText<496> text;
  };

  static constexpr Channel::Size channel_size{
      round_up(bytes_of<Statement> + most_numbers * bytes_of<Index>, cache_line_bytes), 1};

  Agreement(Transport& transport, Index offset, int first_flag)
      : transport_(transport), channel_(transport, channel_size, offset, first_flag) {}

  /// Tells the other ranks which call this one makes, without waiting for their statements.
  Status propose(std::string_view call, std::span<const Index> numbers = {}) {
    return state(call, std::ssize(numbers), numbers);
  }

  /// Tells the other ranks that this one cannot make the call. It replaces `propose` and `collect`.
  Status refuse(std::string_view why) {
    TILEWRIGHT_TRY(state(why, -1, {}));
    return channel_.release();
  }

  /// Waits for all the statements. If they agree, `take` is called with each rank's numbers, in
  /// rank order.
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

  /// Fails if any rank has refused the call, or has stated another one than this rank.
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
