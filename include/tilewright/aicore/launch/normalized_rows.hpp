#pragma once

#include "tilewright/device/prologue.hpp"
#include "tilewright/epilogue/functions.hpp"
#include "tilewright/kernel/tile.hpp"

namespace tilewright::aicore::detail {

/// Some rows of a view after any norm, a step of columns at a time, so that rows of any length fit
/// in UB. It borrows its arguments.
template <class Worker>
class NormalizedRows {
  using Handle = tilewright::Tile;

 public:
  /// Only the rows `chosen` are taken, if those are given.
  NormalizedRows(Worker& worker, const View<const void>& x, std::optional<IndexList> chosen,
                 const Norm* norm)
      : worker_(worker),
        x_(x),
        chosen_(chosen),
        norm_(norm),
        mean_(worker.tile(height(), 1)),
        factor_(worker.tile(height(), 1)) {
    if (norm == nullptr) return;
    if (norm->kind == NormKind::layer) average(mean_, [&](Range columns) { return load(columns); });
    average(factor_, [&](Range columns) {
      const Handle own = centred(columns);
      return worker_.evaluate(own * own);
    });
    if (x.dtype() == DType::f16) {
      worker.assign(factor_, 1 / sqrt(factor_ + norm->eps));
      return;
    }

    // Squares of the wider types can overflow, so they are also summed scaled down, as on a CPU.
    constexpr f32 shrink = 0x1p-80F;
    const Handle shrunk = worker.tile(height(), 1);
    average(shrunk, [&](Range columns) {
      const Handle own = worker_.evaluate(centred(columns) * shrink);
      return worker_.evaluate(own * own);
    });
    worker.assign(factor_, where(factor_ < std::numeric_limits<f32>::infinity(),
                                 1 / sqrt(factor_ + norm->eps), shrink / sqrt(shrunk)));
  }

  Index height() const { return chosen_ ? chosen_->size : x_.height(); }

  /// Calls `use(columns, tile)` for each step.
  void for_each_step(const auto& use) const {
    for (const Range columns : worker_.steps({0, x_.width()}, step)) {
      const Handle own = centred(columns);
      const auto row = [&](const AnyArray& vector) {
        return worker_.load(view(vector).columns(columns));
      };
      if (norm_ != nullptr) {
        worker_.assign(own, own * factor_);
        if (norm_->weight) {
          const Handle weight = row(*norm_->weight);
          if (norm_->zero_centred) worker_.assign(weight, weight + 1);
          worker_.assign(own, own * weight);
        }
        if (norm_->bias) worker_.assign(own, own + row(*norm_->bias));
      }
      use(columns, own);
    }
  }

  void store(const View<void>& to) const {
    for_each_step(
        [&](Range columns, const Handle& own) { worker_.store(to.columns(columns), own); });
  }

 private:
  static constexpr Index step = 1024;

  Handle load(Range columns) const {
    return chosen_ ? worker_.gather(x_.columns(columns), *chosen_)
                   : worker_.load(x_.columns(columns));
  }

  Handle centred(Range columns) const {
    const Handle own = load(columns);
    if (norm_ != nullptr && norm_->kind == NormKind::layer) worker_.assign(own, own - mean_);
    return own;
  }

  void average(const Handle& result, const auto& term) const {
    worker_.assign(result, 0);
    for (const Range columns : worker_.steps({0, x_.width()}, step))
      worker_.assign(result, result + worker_.row_sum(term(columns)));
    worker_.assign(result, result / x_.width());
  }

  Worker& worker_;
  View<const void> x_;
  std::optional<IndexList> chosen_;
  const Norm* norm_;
  Handle mean_;
  Handle factor_;
};

/// Returns the Norm that a prologue is, or null if there is none.
inline const Norm* norm_of(const std::optional<tilewright::detail::AnyPrologue>& prologue) {
  if (!prologue || prologue->norm() != nullptr) return prologue ? prologue->norm() : nullptr;
  throw tilewright::detail::Refusal(
      invalid_value("a prologue of your own is CPU code; on a chip it must be a tw::Norm"));
}

}  // namespace tilewright::aicore::detail
