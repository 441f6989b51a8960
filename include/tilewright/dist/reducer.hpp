#pragma once

#include "tilewright/dist/transfer_engine.hpp"
#include "tilewright/epilogue/rows.hpp"

namespace tilewright::dist::detail {

/// Finishes the rows that a scatter receives. It adds up the ranks' terms in small pieces, and
/// applies the epilogue to each piece while it is in L1.
template <class TargetList>
class Reducer {
 public:
  /// `out` and `epilogue` are borrowed. `epilogue` is null if there is none.
  Reducer(Isa isa, const AnyOutput& out, const epilogue::detail::Apply* epilogue)
      : isa_(isa), out_(out), epilogue_(epilogue) {}

  /// Adds up what `peers` have sent for this part, and writes it to the output through the
  /// epilogue.
  void finish(const TransferEngine& engine, const RunPart& part, Range peers) const {
    on_target<TargetList>(isa_, [&]<class Target>(Target) {
      const OutputSpan whole = part.in(out_);
      if (peers.size == 1 && epilogue_ == nullptr) return part.message.copy_to<Target>(whole);
      add_up<Target>(engine, part, peers,
                     [&](const RowMajor<const f32>& sums, Range rows, Range columns) {
                       const OutputSpan to = whole.slice(rows, columns);
                       if (epilogue_ != nullptr)
                         return epilogue::detail::write_rows({sums, sums}, to, *epilogue_);
                       copy_rows<Target>(InputSpan::whole(sums), to);
                     });
    });
  }

  /// Writes the same sum to the message `to`, which must have the part's shape.
  void pass_on(const TransferEngine& engine, const RunPart& part, Range peers,
               const MessageView& to) const {
    on_target<TargetList>(isa_, [&]<class Target>(Target) {
      add_up<Target>(engine, part, peers,
                     [&](const RowMajor<const f32>& sums, Range rows, Range columns) {
                       to.slice(rows, columns).fill<Target>(InputSpan::whole(sums));
                     });
    });
  }

 private:
  /// Calls `use(sums, rows, columns)` for each piece, with ranges that are relative to the part.
  template <class Target>
  static void add_up(const TransferEngine& engine, const RunPart& part, Range peers,
                     FunctionRef<void(const RowMajor<const f32>&, Range, Range)> use) {
    alignas(cache_line_bytes) f32 total[sum_piece];
    const Index width = std::min(part.columns.size, sum_piece);
    const Index height = sum_piece / width;
    for (Index row = 0; row < part.own_rows.size; row += height) {
      for (Index column = 0; column < part.columns.size; column += width) {
        const Range rows = Range{0, part.own_rows.size}.part(row, height);
        const Range columns = Range{0, part.columns.size}.part(column, width);
        const auto term = [&](int number) {
          return engine.part_from(part, static_cast<int>(peers.begin) + number)
              .slice(rows, columns);
        };
        use(add_messages<Target>(static_cast<int>(peers.size), term, total), rows, columns);
      }
    }
  }

  Isa isa_;
  const AnyOutput& out_;
  const epilogue::detail::Apply* epilogue_;
};

}  // namespace tilewright::dist::detail
