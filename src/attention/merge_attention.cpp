#include "../rows/row_work.hpp"
#include "tilewright/ops/attention.hpp"

namespace tilewright::ops {
namespace {

using tilewright::detail::check_output;
using tilewright::detail::check_shaped;
using tilewright::detail::most_head_size;

Status check(std::span<const PartialAttention> parts, const AnyOutput& out,
             const std::optional<AnyOutput>& lse) {
  if (parts.empty()) return invalid_value("there are no parts; there must be at least one");
  TILEWRIGHT_TRY(detail::check_rows("out", out, 1, "[..., size]"));
  TILEWRIGHT_TRY(tilewright::detail::check_head_size("out", out));
  const ArrayLayout rows = out.layout().without_axis(0);
  if (lse) TILEWRIGHT_TRY(check_shaped("lse", *lse, rows));
  for (const PartialAttention& part : parts) {
    const std::string number = "[" + std::to_string(&part - parts.data()) + "]";
    const std::string out_name = "outs" + number;
    const std::string lse_name = "lses" + number;
    TILEWRIGHT_TRY(check_shaped(out_name, part.out, out.layout()));
    TILEWRIGHT_TRY(check_shaped(lse_name, part.lse, rows));
    TILEWRIGHT_TRY(check_output("out", out, {{out_name, part.out, true}, {lse_name, part.lse}}));
    if (lse)
      TILEWRIGHT_TRY(check_output(
          "lse", *lse, {{"out", out}, {out_name, part.out}, {lse_name, part.lse, true}}));
  }
  return {};
}

template <class T>
Array<T> as_column(const Array<T>& lse) {
  return lse.with_layout(lse.layout().with_axis(0));
}

/// The state of one row's softmax.
struct OneRow {
  alignas(cache_line_bytes) f32 state[most_head_size + 2];

  tile::detail::SoftmaxRows rows(Index size) { return {row_major(state, 1, size + 2)}; }
};

}  // namespace

Status merge_attention(std::span<const PartialAttention> parts, const AnyOutput& out,
                       const std::optional<AnyOutput>& lse, const Context& context) {
  TILEWRIGHT_TRY(check(parts, out, lse));
  if (out.layout().empty() && !lse) return {};
  const Range size{0, out.columns()};
  const Index bytes = std::ssize(parts) * size.size * bytes_of<f32>;
  return detail::for_each_share_on_target(
      context, detail::rows_of(out), bytes, [&]<class Target>(Target, Range rows) {
        OneRow memory[2];
        const auto merged = memory[0].rows(size.size);
        const auto next = memory[1].rows(size.size);
        for (Index row = rows.begin; row < rows.end(); ++row) {
          merged.clear();
          for (const PartialAttention& part : parts) {
            // A part's output is already normalised, so it merges as a sum whose total weight is 1.
            tile::InputRow(part.out, row).read<Target>(size, next.state.data());
            tile::InputRow(as_column(part.lse), row).read<Target>({0, 1}, &next.largest(0));
            next.total(0) = 1;
            merged.merge<Target>(next);
          }
          merged.write_means<Target>(merged.sums(0));
          tile::OutputRow(out, row).write<Target>(size, merged.state.data());
          const f32 total = merged.largest(0) + std::log(merged.total(0));
          if (lse) tile::OutputRow(as_column(*lse), row).write<Target>({0, 1}, &total);
        }
      });
}

}  // namespace tilewright::ops
