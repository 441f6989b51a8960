#pragma once

#include "tilewright/aicore/launch/kernel.hpp"
#include "tilewright/weights/quantized_activations.hpp"

namespace tilewright::aicore::detail {

/// Returns a result's value, or throws its error as a Kernel's functions do.
template <class T>
T value_of(Result<T> result) {
  tilewright::detail::require_ok(result.status());
  return std::move(*result);
}

/// The left operand of a layer's products, with rows that are numbered on through its batch.
struct Activations {
  AnyArray values;

  /// For bytes: a column of floats; or for MX, the exponents of each row's blocks.
  std::optional<AnyArray> scales{};

  bool is_mx() const { return scales && scales->dtype() == DType::u8; }
};

/// What activations of floats become, for a product with quantised weights.
enum class Rounding : std::uint8_t { none, int8, fp8, mx };

inline Result<Rounding> rounding_for(const Weights& w, ActivationFormat asked,
                                     const Options& options) {
  if (options.fp8_activations) {
    if (w.has_small_floats()) return w.exponents ? Rounding::mx : Rounding::fp8;
    return invalid_value("activations is 'fp8'; the weights must then be FP8, MXFP8 or MXFP4");
  }
  if (asked == ActivationFormat::floating) return Rounding::none;
  const bool takes_int8 = w.scales && w.takes_int8();
  if (asked == ActivationFormat::automatic)
    return takes_int8 && w.rounds_activations ? Rounding::int8 : Rounding::none;
  if (asked == ActivationFormat::int8 && takes_int8) return Rounding::int8;
  return invalid_value("activations is '", name_of(asked),
                       "', which a chip cannot use with these weights; it takes int8 only with "
                       "weights of 4-bit integers or symmetric 8-bit ones");
}

/// Accepts activations that are bytes already, if they are i8 with one scale for each row.
inline Result<Activations> activations_of(const AnyArray& values,
                                          const block::detail::RowScales& given, const Weights& w) {
  if (values.dtype() != DType::i8 || given.zero_points || given.group_size < values.columns() ||
      !w.takes_int8()) {
    return invalid_value(
        "on a chip, quantised activations must be int8 with one scale for each token and no zero "
        "points, and the weights 4-bit integers or symmetric 8-bit ones");
  }
  ArrayLayout layout = values.layout();
  layout.set(0, 1, 0);
  for (int axis = 1; axis < layout.rank(); ++axis)
    layout.set(axis, layout.extent(axis), given.scales.layout().stride(axis));
  return Activations{values, given.scales.with_layout(layout)};
}

/// Gives each block of 32 values the least exponent with which it fits FP8.
inline const VectorOperation& block_exponents() {
  static const VectorOperation operation{
      "block exponents", {4, 5}, [](Values own, Index /*first*/) {
        for (Index i = 0; i < own[0].rows() * own[0].columns(); ++i) {
          f32 largest = 0;
          for (const f32 value : std::span(own[1].data() + i * mx_block, mx_block))
            largest = std::max(largest, std::abs(value));
          own[0].data()[i] =
              std::clamp(std::ceil(std::log2(largest / f8_e4m3::largest)), -127.F, 127.F) + 127;
        }
      }};
  return operation;
}

inline const VectorOperation& block_scaling() {
  static const VectorOperation operation{
      "scale blocks", {}, [](Values own, Index /*first*/) {
        for (Index i = 0; i < own[0].rows() * own[0].columns(); ++i)
          own[0].data()[i] =
              std::ldexp(own[1].data()[i], 127 - static_cast<int>(own[2].data()[i / mx_block]));
      }};
  return operation;
}

/// Writes rows as bytes, with their scales.
inline void quantize_rows(Worker& worker, const NormalizedRows<Worker>& rows, Rounding rounding,
                          const View<void>& values, const View<void>& scales) {
  if (rounding == Rounding::mx) {
    return rows.for_each_step([&](Range columns, const Handle& own) {
      const Range blocks{columns.begin / mx_block, columns.size / mx_block};
      const Handle exponents =
          worker.compute_rows(block_exponents(), worker.tile(own.height(), blocks.size), own);
      worker.store(scales.columns(blocks), exponents);
      worker.store(values.columns(columns),
                   worker.compute_rows(block_scaling(), own, own, exponents));
    });
  }
  const Handle scale = worker.tile(rows.height(), 1, 0);
  rows.for_each_step([&](Range, const Handle& own) {
    worker.assign(scale, maximum(scale, worker.row_max(abs(own))));
  });
  worker.assign(scale, scale / (rounding == Rounding::int8 ? 127 : f8_e4m3::largest));
  worker.store(scales, scale);
  const Handle inverse = worker.evaluate(where(scale, 1 / scale, 0));
  rows.for_each_step([&](Range columns, const Handle& own) {
    worker.store(values.columns(columns), own * inverse);
  });
}

/// Adds a pass in which the vector cores gather the `chosen` rows of x, normalise them and round
/// them, if any of that is asked for. The caller must then add a barrier before they are used.
inline Activations prepare_activations(Kernel& kernel, const std::string& name, const AnyArray& x,
                                       std::optional<std::span<const Index>> chosen,
                                       const Norm* norm, Rounding rounding, Index card = 0) {
  if (!chosen && norm == nullptr && rounding == Rounding::none) return {x};
  const View<const void> all = view(x);
  const Index height = chosen ? std::ssize(*chosen) : all.height();
  const AnyOutput values = kernel.arrays().allocate(name,
                                                    rounding == Rounding::none   ? x.dtype()
                                                    : rounding == Rounding::int8 ? DType::i8
                                                                                 : DType::f8_e4m3,
                                                    height, x.columns());
  const bool is_mx = rounding == Rounding::mx;
  // They are stored by columns, so that the cube reads a step's exponents in long runs.
  const AnyOutput scales = kernel.arrays()
                               .allocate("the scales of " + name, is_mx ? DType::u8 : DType::f32,
                                         is_mx ? x.columns() / mx_block : 1, height)
                               .transposed();
  const Index block = std::clamp<Index>(ceil_div(height, kernel.cores()), 2, 32);
  const schedule::DataParallel<> whole;
  kernel.launch(
      schedule::detail::AnySchedule(whole), {.rows = {height, block}},
      [&](Worker& worker, const Item& item) {
        const NormalizedRows rows(
            worker, chosen ? all : all.rows(item.rows),
            chosen ? std::optional(IndexList(*chosen).part(item.rows)) : std::nullopt, norm);
        if (rounding == Rounding::none) return rows.store(view(values).rows(item.rows));
        quantize_rows(worker, rows, rounding, view(values).rows(item.rows),
                      view(scales).rows(item.rows));
      },
      card);
  return {values, rounding == Rounding::none ? std::nullopt : std::optional<AnyArray>(scales)};
}

}  // namespace tilewright::aicore::detail
