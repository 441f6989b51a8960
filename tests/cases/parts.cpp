#include "cases/parts.hpp"

#include "support/targets.hpp"
#include "tilewright/ops/formats.hpp"

namespace tilewright::test {

const std::vector<Operator>& all_operators() {
  static const std::vector<Operator> operators = [] {
    std::vector<Operator> all;
    for (const auto family : {product_cases, attention_cases, feed_forward_cases, recurrent_cases,
                              row_cases, distributed_cases})
      std::ranges::copy(family(), std::back_inserter(all));
    return all;
  }();
  return operators;
}

double Case::narrowing(bool handed_over) const {
  const bool has_unit = !setting_.isa || has_bf16_unit(*setting_.isa);
  return handed_over && has_unit ? rounding_of(DType::bf16) : 0;
}

void draw_ends(Draws& draws, std::span<Index> ends, Index total) {
  for (Index& end : ends) end = draws.one_in(4) ? total / 2 : draws.up_to(total + 1) - 1;
  std::ranges::sort(ends);
  if (!ends.empty() && !draws.one_in(4)) ends.back() = total;
}

Choice draw_choice(Draws& draws, const Context& setting) {
  if (setting.resolved_batch_invariant() || draws.one_in(3)) return {};
  return {.schedule = draws.among(std::array{"data_parallel", "split_k", "tail_split_k", "stream_k",
                                             "single_core_split_k"}),
          .block = GemmShape{draws.up_to(20), 16 * draws.up_to(3), 32 * draws.up_to(2)},
          .workers = draws.up_to(9)};
}

FusedChoice draw_fused_choice(Draws& draws, const Context& setting, Index granule) {
  if (setting.resolved_batch_invariant() || draws.one_in(3)) return {};
  return {draws.among(std::array{"auto", "data_parallel", "stream_k", "stream_k"}),
          FusedChoice::Tile{draws.up_to(40), granule * draws.up_to(2)}, draws.up_to(9)};
}

AnyOutput shaped(const TestMatrix& matrix, std::initializer_list<Index> rows,
                 std::initializer_list<Index> columns) {
  ArrayLayout layout;
  for (const auto& [axis, extents] : {std::pair(0, columns), std::pair(1, rows)}) {
    Index stride = matrix.array().layout().stride(axis);
    for (auto extent = std::rbegin(extents); extent != std::rend(extents); ++extent) {
      layout.set(layout.rank(), *extent, stride);
      stride *= *extent;
    }
  }
  return matrix.array().with_layout(layout);
}

Layer::Layer(Draws& draws, const TestMatrix& plain)
    : Layer(plain,
            draws.among(std::array{"plain", "plain", "plain", "packed", "packed", "packed", "int8",
                                   "int4", "fp8", plain.columns() % 32 == 0 ? "q4_0" : "packed"})) {
}

Layer::Layer(const TestMatrix& plain, std::string_view format) : plain_(&plain) {
  if (format == "plain") return;
  Result<ops::Weights> made = format == "packed"
                                  ? ops::pack(plain.array())
                                  : ops::quantize(plain.array(), format, format == "int4" ? 32 : 0);
  if (!made.ok()) throw std::runtime_error(made.status().message());
  packed_ = std::move(*made);
  if (packed_->quantized() == nullptr) return;
  quantized_values_.emplace(plain.rows(), plain.columns());
  EXPECT_OK(packed_->dequantize(quantized_values_->matrix()));
}

Row Layer::of(Row x, double narrowed) const {
  if (quantized_values_ && packed_->quantized()->activations() == ActivationFormat::int8) {
    double largest = 0;
    for (const auto [value, tolerance] : x)
      largest = std::max(largest, std::abs(value) + tolerance);
    for (Expected& value : x) value.tolerance += largest / 254;
  }
  return times(rounded(rounded(x, narrowed), narrowed), quantized_values_.value_or(*plain_));
}

}  // namespace tilewright::test
