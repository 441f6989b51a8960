#pragma once

#include <array>

#include "tilewright/core/named.hpp"
#include "tilewright/schedule/data_parallel.hpp"
#include "tilewright/schedule/single_core_split_k.hpp"
#include "tilewright/schedule/split_k.hpp"
#include "tilewright/schedule/stream_k.hpp"

namespace tilewright::schedule {
namespace detail {

/// A borrowed schedule of any type, so that planner and kernel are compiled once for them all.
class AnySchedule {
 public:
  template <Schedule S>
  constexpr explicit AnySchedule(const S& schedule)
      : schedule_(&schedule),
        name_(S::name),
        outline_([](const void* self, const Grid& grid) {
          return static_cast<const S*>(self)->outline(grid);
        }),
        item_([](const void* self, const Grid& grid, Index share, Index position) {
          return static_cast<const S*>(self)->item(grid, share, position);
        }) {
    if constexpr (requires { schedule.swizzle; }) swizzle_ = schedule.swizzle;
    if constexpr (requires { schedule.splits_k; }) splits_k_ = schedule.splits_k;
    if constexpr (requires { schedule.keeps_a; }) keeps_a_ = schedule.keeps_a;
    if constexpr (requires { schedule.fixed_cuts; }) fixed_cuts_ = schedule.fixed_cuts;
    is_ragged_ = requires { S::is_ragged; };
    on_request_ = requires { S::on_request; };
  }

  std::string_view name() const { return name_; }
  const std::optional<RuntimeSwizzle>& swizzle() const { return swizzle_; }
  bool splits_k() const { return splits_k_; }
  bool keeps_a() const { return keeps_a_; }
  bool has_fixed_cuts() const { return fixed_cuts_; }
  bool is_ragged() const { return is_ragged_; }
  bool on_request() const { return on_request_; }

  Outline outline(const Grid& grid) const {
    return grid.blocks() == 0 && !is_ragged_ ? Outline{} : outline_(schedule_, grid);
  }

  std::optional<WorkItem> item(const Grid& grid, Index share, Index position) const {
    return item_(schedule_, grid, share, position);
  }

 private:
  const void* schedule_;
  std::string_view name_;
  Outline (*outline_)(const void*, const Grid&);
  std::optional<WorkItem> (*item_)(const void*, const Grid&, Index, Index);
  std::optional<RuntimeSwizzle> swizzle_{};
  bool splits_k_ = false;
  bool keeps_a_ = false;
  bool fixed_cuts_ = false;
  bool is_ragged_ = false;
  bool on_request_ = false;
};

}  // namespace detail

/// Lets the planner, or a Choice, pick one of these. A tie goes to the first.
template <Schedule... Schedules>
struct OneOf {
  static_assert(tilewright::detail::have_distinct_names<Schedules...>,
                "The schedules of a OneOf need different names.");

  static constexpr std::array<detail::AnySchedule, sizeof...(Schedules)> schedules{
      detail::AnySchedule(tilewright::detail::default_part<Schedules>)...};
};

using Auto =
    OneOf<DataParallel<>, TailSplitK<>, StreamK<>, SplitK<>, OnRequest<SingleCoreSplitK<>>>;

/// Calls `function` with the items of one share, in order.
template <class S, class Function>
void for_each_item(const S& schedule, const Grid& grid, Index share, const Function& function) {
  for (Index position = 0; const auto item = schedule.item(grid, share, position); ++position) {
    function(*item);
  }
}

}  // namespace tilewright::schedule
