#pragma once

#include "tilewright/aicore/arch/ordering.hpp"

namespace tilewright::aicore::detail {

/// Places flags for emitted code, whose text must have a place for every flag of every shape.
///
/// A set may always be later, and a wait earlier, while the set still comes first. So a flag that
/// leaves a fenced section is set at its end, and one that enters it is awaited at its beginning.
/// Two pipes then have at most one flag at each such place.
///
/// The outermost fenced sections are stages, which all three cores have. Flags between cores go
/// there. On an A2 they are for both vector cores at once, and stop the scalar pipe.
class FenceInserter final : public Ordering {
 public:
  FenceInserter(Recorder& recorder, int group)
      : Ordering(recorder, group), transcript_(*recorder.transcript()) {
    for (int member = 0; member < cores_in_a_group; ++member) read_sections(member);
  }

 private:
  using Entry = Transcript::Entry;

  /// Flags go before or after one of a core's entries. Each of the last four is a section.
  enum class Side : std::uint8_t { before, after, room, late_sets, waits, sets };

  struct Spot {
    std::size_t entry;
    Side side;

    auto operator<=>(const Spot&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  struct Placed {
    Spot spot;
    Kind kind;
    Flag flag;
  };

  /// The entries that begin and end a fenced section.
  struct Bounds {
    std::size_t begin;
    std::size_t end = 0;

    Spot head(Side side = Side::waits) const { return {begin, side}; }
    Spot tail() const { return {end, Side::sets}; }
  };

  /// Where an instruction is: its entry, the innermost fenced section, and the stage.
  struct Location {
    std::size_t entry;
    std::size_t fence;
    Index stage;
  };

  struct Member {
    std::vector<Entry> entries;
    std::vector<Bounds> fences;
    std::vector<std::size_t> stages;  // Among the fences.
    std::vector<Location> instructions;
    std::vector<Placed> placed;
  };

  /// The flags from one pipe to another in the same core.
  struct Channel {
    struct Wait {
      std::uint32_t position;  // That of the step after it.
      std::size_t fence;
      Spot spot;
    };

    std::vector<Wait> waits;
    std::size_t last_set = 0;      // Among its core's placed flags.
    std::size_t acknowledged = 0;  // The setter knows that this many waits have passed.
    std::size_t last_asked = 0;    // This set was the last to need an acknowledgement.
  };

  /// The last flag from a pipe of one core to a pipe of another.
  struct Crossing {
    Index set_in = -1;
    Index awaited_in = -1;
    std::size_t set = 0;  // Among the setter's placed flags.
  };

  void read_sections(int number) {
    Member& own = nth(members_, number);
    own.entries = std::exchange(nth(transcript_.cores, cube_ + number), {});
    std::vector<Form> forms;
    std::vector<std::size_t> open;
    for (std::size_t i = 0; i < own.entries.size(); ++i) {
      const Entry& entry = own.entries[i];
      if (entry.kind == Entry::Kind::instruction) {
        if (open.size() < 2)
          recorder_.fail(
              "insert_flags cannot place flags for emitted code, except in a tile program");
        own.instructions.push_back({i, open.empty() ? 0 : open.back(), std::ssize(own.stages) - 1});
      } else if (entry.kind == Entry::Kind::end_section) {
        if (forms.back() == Form::fenced) {
          own.fences[open.back()].end = i;
          open.pop_back();
        }
        forms.pop_back();
      } else if (forms.emplace_back(entry.form) == Form::fenced) {
        if (open.empty()) own.stages.push_back(own.fences.size());
        open.push_back(own.fences.size());
        own.fences.push_back({i});
      }
    }
  }

  Member& member_of(Port port) { return nth(members_, port.member()); }

  const Location& location_of(std::size_t step) {
    return nth(member_of(steps_[step].port).instructions, steps_[step].issued);
  }

  const Location& next_location(Port port) {
    return nth(member_of(port).instructions, nth(issued_, port.member()));
  }

  std::size_t place(Spot spot, Kind kind, const Flag& flag) {
    std::vector<Placed>& placed = member_of(kind == Kind::set ? flag.from : flag.to).placed;
    placed.push_back({spot, kind, flag});
    return placed.size() - 1;
  }

  void order(std::span<Event> needed, Port to) override {
    for (const Event& earlier : needed) {
      if (clock_of(to).knows(earlier) || !recorder_.status().ok()) continue;
      if (earlier.port.core == to.core) {
        clock_of(to).join(steps_[order_within_core(earlier, to)].clock);
        continue;
      }
      const std::size_t step = steps_of(earlier.port)[earlier.position];
      const Index from = location_of(step).stage;
      const Index now = next_location(to).stage;
      if (from == now)
        return recorder_.fail(
            "the vector cores share memory within one stage, which cannot be emitted");
      if (are_siblings(earlier.port, to)) {  // No flag joins them, so the cube's FIX passes it on.
        const Port fix{cube_, Pipe::fix};
        cross(fix, to, cross(earlier.port, fix, from, now), now);
      } else {
        cross(earlier.port, to, from, now);
      }
      clock_of(to).join(steps_[step].clock);
    }
  }

  /// Has a pipe of the other side know, by stage `now`, that a pipe has finished a stage. Returns
  /// the stage from which it knows that.
  Index cross(Port from, Port to, Index stage, Index now) {
    if (listing_.chip.l0c_to_ub > 0) return cross(Flag{from, to}, stage, now);
    Index known = 0;
    for (const int vector : {cube_ + 1, cube_ + 2}) {
      known = cross(from.core == cube_ ? Flag{from, {vector, Pipe::scalar}}
                                       : Flag{{vector, from.pipe}, {cube_, Pipe::scalar}},
                    stage, now);
    }
    return known;
  }

  Index cross(const Flag& flag, Index stage, Index now) {
    Crossing& last = nth(crossings_, channel_index(flag.from, flag.to));
    if (last.set_in >= stage) return last.awaited_in;
    const auto bounds = [&](Port port, Index number) {
      return member_of(port).fences[nth(member_of(port).stages, number)];
    };
    if (last.awaited_in != now) {
      last.set = place({}, Kind::set, flag);
      place(bounds(flag.to, now).head(), Kind::wait, flag);
    }
    member_of(flag.from).placed[last.set].spot = bounds(flag.from, stage).tail();
    last.set_in = stage;
    return last.awaited_in = now;
  }

  /// Returns the last step that the flag is set after.
  std::size_t order_within_core(const Event& earlier, Port to) {
    Member& own = member_of(to);
    const Location& here = next_location(to);
    const Bounds bounds = own.fences[here.fence];
    Channel& channel = nth(channels_, channel_index(earlier.port, to));
    const std::size_t number = channel.waits.size();
    const Flag flag{earlier.port, to, static_cast<int>(number % acknowledgement)};

    // The set may follow any of these steps.
    auto steps = std::span(steps_of(earlier.port)).subspan(earlier.position);
    const auto inside = std::ranges::partition_point(
        steps, [&](std::size_t step) { return location_of(step).fence != here.fence; });
    const bool enters = inside != steps.begin();
    steps = enters ? std::span(steps.begin(), inside) : steps.first(1);
    const auto last_beside = [&](auto step) {
      while (enters && step + 1 != steps.end() &&
             location_of(step[1]).fence == location_of(*step).fence)
        ++step;
      return *step;
    };
    const auto spot_after = [&](std::size_t step) {
      const Location& there = location_of(step);
      return enters ? own.fences[there.fence].tail() : Spot{there.entry, Side::after};
    };
    const Spot wait = enters ? bounds.head() : Spot{here.entry, Side::before};
    if (enters && number > 0 && channel.waits.back().spot == wait) {
      own.placed[channel.last_set].spot = spot_after(steps.front());
      return last_beside(steps.begin());
    }

    const bool has_room = number < acknowledgement + channel.acknowledged;
    auto source = std::ranges::partition_point(steps, [&](std::size_t step) {
      return !has_room &&
             !steps_[step].clock.knows({to, channel.waits[number - acknowledgement].position});
    });
    // A barrier waits for all that came before it anyway, and always has room.
    const bool is_late = to.pipe == Pipe::scalar || source == steps.end();
    if (is_late) source = steps.end() - 1;
    const Spot set = is_late && enters ? bounds.head(Side::late_sets) : spot_after(*source);
    if (is_late && to.pipe != Pipe::scalar) acknowledge(channel, flag, set);
    channel.last_set = place(set, Kind::set, flag);
    place(wait, Kind::wait, flag);
    channel.waits.push_back({next_on(to).position, here.fence, wait});
    return last_beside(source);
  }

  /// Tells the setter of a flag, before `set`, that its id is free. That follows the last wait of
  /// an earlier section if it can, so that one acknowledgement serves all of this section.
  void acknowledge(Channel& channel, const Flag& flag, Spot set) {
    const std::vector<Bounds>& fences = member_of(flag.to).fences;
    const std::size_t here = next_location(flag.to).fence;
    const std::size_t number = channel.waits.size();
    std::size_t wait =
        std::max(number - acknowledgement, std::exchange(channel.last_asked, number));
    while (wait + 1 < number && channel.waits[wait + 1].fence != here) ++wait;
    const auto& [position, fence, spot] = channel.waits[wait];
    const Flag back{flag.to, flag.from, acknowledgement};
    transcript_.meanings[back.key()] = {"the next flag", "free"};
    // The head's waits have no order, so a set that must follow one comes after them all.
    const Spot after = spot.side == Side::waits ? Spot{spot.entry + 1, Side::before} : spot;
    place(fence == here ? after : fences[fence].tail(), Kind::set, back);
    place(fence == here ? set : fences[here].head(Side::room), Kind::wait, back);
    channel.acknowledged = wait + 1;
  }

  void write_instructions() override {
    for (int member = 0; member < cores_in_a_group; ++member) {
      Member& own = nth(members_, member);
      // The same flag for both vector cores is one statement, so those two stay together.
      std::ranges::stable_sort(own.placed, {}, [](const Placed& one) {
        const auto& [from, to, id] = one.flag;
        return std::pair(one.spot, from.core != to.core ? std::pair(from.pipe, to.pipe)
                                                        : std::pair<Pipe, Pipe>{});
      });
      std::span<const Placed> rest = own.placed;
      std::vector<const char*> names;
      for (std::size_t i = 0; i < own.entries.size(); ++i) {
        const Entry& entry = own.entries[i];
        const auto here = std::span(
            rest.begin(), std::ranges::upper_bound(
                              rest, i, {}, [](const Placed& one) { return one.spot.entry; }));
        rest = rest.subspan(here.size());
        if (entry.kind == Entry::Kind::begin_section) names.push_back(entry.name);
        for (const Side side : {Side::before, Side::sets}) write_flags(member, here, side, names);
        nth(transcript_.cores, cube_ + member).push_back(entry);
        if (entry.kind == Entry::Kind::instruction)
          nth(listing_.cores, cube_ + member).push_back(entry.instruction);
        for (const Side side : {Side::after, Side::room, Side::late_sets, Side::waits})
          write_flags(member, here, side, names);
        if (entry.kind == Entry::Kind::end_section) names.pop_back();
      }
    }
  }

  /// Writes those of some flags that are on one side. `names` are those of the open sections.
  void write_flags(int member, std::span<const Placed> flags, Side side,
                   std::span<const char* const> names) {
    const auto side_of = [](const Placed& one) { return one.spot.side; };
    const std::span own(std::ranges::lower_bound(flags, side, {}, side_of),
                        std::ranges::upper_bound(flags, side, {}, side_of));
    if (own.empty()) return;
    std::vector<Entry>& entries = nth(transcript_.cores, cube_ + member);
    if (side >= Side::room) {
      constexpr std::array<std::pair<const char*, const char*>, 4> headings{{
          {"room", "Wait for ids to be free, for the flags of this "},
          {"late_sets", "Set the flags that could not be set before this "},
          {"waits", "Wait for the data and the buffers of this "},
          {"sets", "Tell those that wait for this "},
      }};
      const auto [name, title] =
          nth(headings, static_cast<int>(side) - static_cast<int>(Side::room));
      entries.push_back({Entry::Kind::begin_section,
                         {},
                         name,
                         transcript_.keep(title + std::string(names.back())),
                         Form::any_order});
    }
    for (const auto& [spot, kind, flag] : own)
      recorder_.add(kind == Kind::set ? flag.from : flag.to, kind, flag);
    if (side >= Side::room) entries.push_back({Entry::Kind::end_section});
  }

  Transcript& transcript_;
  std::array<Member, cores_in_a_group> members_;
  std::array<Channel, std::size_t{pipes_in_a_group} * pipes_in_a_group> channels_;
  std::array<Crossing, std::size_t{pipes_in_a_group} * pipes_in_a_group> crossings_;
};

}  // namespace tilewright::aicore::detail
