#pragma once

#include "tilewright/device/any_epilogue.hpp"
#include "tilewright/device/sliced_gemm.hpp"
#include "tilewright/dist/compute_block.hpp"
#include "tilewright/epilogue/rows.hpp"

namespace tilewright::dist {

/// The [N, K] weights of one rank, which it borrows.
class Weights {
 public:
  /// Accepts anything that converts to a WeightView.
  template <std::convertible_to<WeightView> Layer>
  Weights(const Layer& layer) : first_(layer) {}

  /// For two products, which the epilogue reads as `acc` and `acc2`.
  Weights(const WeightView& first, const WeightView& second) : first_(first), second_(second) {}

  /// Takes one matrix for each of the rank's groups, of which there may be none. The epilogue then
  /// sees the product as [groups, rows, columns].
  Weights(std::span<const WeightView> groups) : groups_(groups) {}
  Weights(const std::vector<WeightView>& groups) : groups_(groups) {}

  bool is_grouped() const { return !first_; }
  std::span<const WeightView> groups() const { return first_ ? std::span(&*first_, 1) : groups_; }
  const WeightView* second() const { return second_ ? &*second_ : nullptr; }

 private:
  std::optional<WeightView> first_{};
  std::optional<WeightView> second_{};
  std::span<const WeightView> groups_{};
};

/// How a GatherGemm or a GemmScatter runs.
struct Settings {
  Transfer transfer{};
  GemmOptions gemm{};                                          ///< For each cluster's product.
  ActivationFormat activations = ActivationFormat::automatic;  ///< For quantised weights.
};

namespace detail {

/// The compute block that multiplies: a GEMM for each group of a cluster, in the planner's blocks
/// and order. Finished tiles go through the epilogue straight to their strips' places.
template <class B, class Parts>
class ClusterGemm final : public ComputeBlock {
  static_assert(
      std::same_as<typename Parts::Schedule, schedule::Auto>,
      "A distributed product takes no schedule: name one for its clusters in Settings::gemm.");

  using Products = tilewright::detail::SlicedGemm<B, Parts>;
  using Slice = tilewright::detail::Slice;

 public:
  using Erased = tilewright::detail::AnyEpilogue<typename Parts::TargetList>;

  /// Everything is borrowed.
  ClusterGemm(const Weights& weights, const Erased& epilogue, const Settings& settings)
      : weights_(weights), epilogue_(epilogue), settings_(settings) {}

  std::string_view name() const override {
    return weights_.is_grouped() ? "grouped_matmul" : "matmul";
  }
  bool is_grouped() const override { return weights_.is_grouped(); }
  Index groups() const override { return std::ssize(weights_.groups()); }
  DType operand() const override { return operand_; }

  Status prepare(const AnyArray& x, const AnyArray& product, const Context& context) override {
    TILEWRIGHT_TRY(check(x, product));
    const Result<Isa> isa = Parts::TargetList::choose(context.isa);
    TILEWRIGHT_TRY(isa.status());
    isa_ = *isa;
    const auto is_bf16 = [](const WeightView& view) { return view.dtype() == DType::bf16; };
    Parts::TargetList::dispatch(isa_, [&]<class Target>(Target) {
      if (x.dtype() == DType::bf16 && std::ranges::all_of(weights_.groups(), is_bf16))
        operand_ = block::Machine::of<Target, bf16, bf16>(caches(), 1).operand;
    });

    shape_ = {InputSpan::whole(product).rows.size, product.columns(), x.columns()};
    dtype_ = x.dtype();
    product_ = AnyOutput().with_layout(product.layout());
    cuts_along_k_ = !context.resolved_batch_invariant() &&
                    std::ranges::all_of(weights_.groups(), Products::can_cut_along_k);
    const int workers = context.executor->concurrency();
    products_.emplace(GemmOptions{context, settings_.gemm.choice, settings_.gemm.tuning},
                      settings_.activations, workers);
    far_ = weight_bytes() > tilewright::detail::real(workers * caches().l2_share());
    return {};
  }

  Status check_untouched(std::string_view name, const AnyArray& written) const override {
    for (const WeightView& view : weights_.groups())
      TILEWRIGHT_TRY(Products::check("w", view, written, settings_.activations));
    if (const WeightView* second = weights_.second())
      TILEWRIGHT_TRY(Products::check("w", *second, written, settings_.activations));
    return tilewright::detail::check_untouched(epilogue_, name, written);
  }

  Result<Index> plan(const ClusterProduct& product) override {
    ScratchAllocator counted;
    Result<Index> most = 0;
    for_each_slice(product, take_partial_sums(counted, product), [&](const Slice& slice) {
      if (!most.ok()) return;
      const Result<Index> bytes = products_->plan(slice);
      if (!bytes.ok() || *bytes > *most) most = bytes;
    });
    return most.ok() ? counted.bytes() + *most : most;
  }

  void run(const ClusterProduct& product, const Workers& workers, std::byte* workspace) override {
    const bool keeps_a = !product.is_new && !product.strips.empty() &&
                         product.strips.front().group == product.strips.back().group;
    ScratchAllocator memory(workspace);
    for_each_slice(product, take_partial_sums(memory, product), [&](const Slice& slice) {
      if (!keeps_a) prepared_ = {};
      products_->run(slice, workers, workspace + memory.bytes(), prepared_);
    });
  }

  CallFacts facts() const override {
    using tilewright::detail::real;
    return {"",
            shape_,
            groups(),
            name_of(dtype_),
            groups() > 0 ? weights_.groups()[0].format() : "none",
            settings_.gemm.choice.pipeline,
            "clusters",
            2 * real(shape_.m) * real(shape_.n) * real(shape_.k) * count(),
            weight_bytes(),
            nullptr,
            {},
            products_ ? products_->multiplied() : DType::f32};
  }

 private:
  int count() const { return weights_.second() != nullptr ? 2 : 1; }

  double weight_bytes() const {
    double bytes = 0;
    for (const WeightView& view : weights_.groups())
      bytes += tilewright::detail::real(count() * view.n() * view.k()) *
               Products::bytes_per_weight(view);
    return bytes;
  }

  Status check(const AnyArray& x, const AnyArray& product) const {
    const auto check_layer = [&](const WeightView& view) -> Status {
      TILEWRIGHT_TRY(Products::check("w", view, product, settings_.activations));
      if (view.n() == product.columns() && view.k() == x.columns())
        return Products::check_first_row("w", view);
      return invalid_value("w has shape [", view.n(), ", ", view.k(), "]; it must be [",
                           product.columns(), ", ", x.columns(), "], for an x of ",
                           x.layout().shape_text());
    };
    for (const WeightView& view : weights_.groups()) TILEWRIGHT_TRY(check_layer(view));
    if (const WeightView* second = weights_.second()) {
      TILEWRIGHT_TRY(check_layer(*second));
      TILEWRIGHT_TRY(Products::check_pair(weights_.groups()[0], *second));
    }

    ArrayLayout whole = product.layout();
    if (weights_.is_grouped()) {
      TILEWRIGHT_TRY(tilewright::detail::check_rank("x", x.layout(), 2, "a matrix"));
      whole.set(2, groups(), 0);
    }
    TILEWRIGHT_TRY(tilewright::detail::check_epilogue(epilogue_, product, whole,
                                                      std::array{epilogue::Operand{"x", x}}));
    if (std::max(epilogue_.products(), 1) == count()) return {};
    return invalid_value("the epilogue reads ", epilogue_.products(), " product(s), but w holds ",
                         count(), "; they must agree");
  }

  /// Each product's sums for all the operand's rows, kept from one part of K to the next.
  using PartialSums = std::array<RowMajor<f32>, max_products>;

  bool is_partial(const ClusterProduct& product) const {
    return cuts_along_k_ && product.depth.size < shape_.k;
  }

  PartialSums take_partial_sums(ScratchAllocator& memory, const ClusterProduct& product) const {
    const Index rows =
        is_partial(product) && !product.strips.empty() ? product.strips.back().rows.end() : 0;
    const auto take = [&] {
      const AnyOutput sums = take_rows(memory, rows, product.columns.size, DType::f32);
      return row_major(static_cast<f32*>(sums.data()), rows, sums.columns(),
                       sums.layout().stride(1));
    };
    const RowMajor<f32> first = take();
    return {first, count() > 1 ? take() : first};
  }

  /// Adds a tile to the partial sums and returns the totals. `first` is its slice's first row.
  epilogue::Tile accumulate(epilogue::Tile tile, Index first, const PartialSums& partial,
                            bool begins) const {
    for (int number = 0; number < count(); ++number) {
      const RowMajor<f32> totals =
          tilewright::detail::nth(partial, number)
              .slice({first + tile.place.rows.begin, tile.place.rows.size}, tile.place.columns);
      const auto terms = std::exchange(tilewright::detail::nth(tile.sums, number), totals);
      on_target<typename Parts::TargetList>(isa_, [&]<class Target>(Target) {
        tile::generate<Target>(totals, [=](const auto& lanes) TILEWRIGHT_INLINE {
          return begins ? lanes.read(terms) : lanes.read(terms) + lanes.read(totals);
        });
      });
    }
    return tile;
  }

  /// Calls `use` with a Slice for each group. If K cannot be split, only its last part does so.
  template <class Use>
  void for_each_slice(const ClusterProduct& product, const PartialSums& partial,
                      const Use& use) const {
    const bool ends = product.depth.end() == shape_.k;
    if (product.columns.size == 0 || !(ends || cuts_along_k_)) return;
    const Range depth = is_partial(product) ? product.depth : Range{0, shape_.k};
    for (std::span<const Strip> rest = product.strips; !rest.empty();) {
      const auto strips = rest.first(
          static_cast<std::size_t>(std::ranges::count(rest, rest[0].group, &Strip::group)));
      rest = rest.subspan(strips.size());
      const Range rows = hull(strips.front().rows, strips.back().rows);
      const auto finish = [&](const epilogue::Tile& tile) {
        const epilogue::Tile totals =
            is_partial(product) ? accumulate(tile, rows.begin, partial, depth.begin == 0) : tile;
        if (ends) write(totals, rows.begin, strips, product);
      };
      const tilewright::detail::TileSink sink(finish);
      const std::optional<RowMajor<f32>> direct = sums_in_result(strips, product);
      use(Slice{.weights = tilewright::detail::nth(weights_.groups(), strips[0].group),
                .columns = product.columns,
                .depth = depth,
                .a = *InputSpan{product.a, rows, depth}.matrix(),
                .sums = direct.value_or(
                    row_major(ScratchAllocator().take<f32>(0), rows.size, product.columns.size, 0)),
                .adds = direct && depth.begin > 0,
                .sink = direct ? nullptr : &sink,
                .second = weights_.second(),
                .far = far_});
    }
  }

  static OutputSpan result_of(const Strip& strip, const ClusterProduct& product) {
    return {product.result,
            {strip.in_result, strip.rows.size},
            product.is_whole ? product.columns : Range{0, product.columns.size}};
  }

  /// Returns the result as a place to accumulate sums, if they need no epilogue or conversion.
  std::optional<RowMajor<f32>> sums_in_result(std::span<const Strip> strips,
                                              const ClusterProduct& product) const {
    if (strips.size() > 1 || !epilogue_.is_identity() || product.result.dtype() != DType::f32)
      return std::nullopt;
    const std::optional<AnyOutput> place = result_of(strips[0], product).matrix();
    if (!place) return std::nullopt;
    const Matrix<f32> sums = place->at<f32>({{}, {0, place->rows()}, {0, place->columns()}});
    return has_contiguous_rows(sums) ? std::optional(as_row_major(sums)) : std::nullopt;
  }

  /// Applies the epilogue to a tile, strip by strip. Its slice starts at operand row `first`.
  void write(const epilogue::Tile& tile, Index first, std::span<const Strip> strips,
             const ClusterProduct& product) const {
    const Range rows = tile.place.rows;
    const Range columns = tile.place.columns;
    for (const Strip& strip : strips) {
      const Range common = intersection({first + rows.begin, rows.size}, strip.rows);
      if (common.size == 0) continue;
      const Range own{common.begin - strip.rows.begin, common.size};
      const OutputSpan to = result_of(strip, product).slice(own, columns);
      const OutputSpan named{product_,
                             {strip.in_product + own.begin, own.size},
                             product.columns.part(columns.begin, columns.size)};
      named.for_each_place([&](Place place, Index done) {
        epilogue::Tile part = tile.slice(
            {common.begin - first - rows.begin + done, place.rows.size}, {0, columns.size});
        if (weights_.is_grouped()) place.batch[0] = strip.group;
        part.place = place;
        epilogue_.on(isa_)(
            part, product.is_whole
                      ? to.array
                      : to.slice({done, place.rows.size}, {0, columns.size}).placed_at(place));
      });
    }
  }

  const Weights& weights_;
  const Erased& epilogue_;
  const Settings& settings_;
  Isa isa_ = Isa::portable;
  DType operand_ = DType::f32;
  DType dtype_ = DType::f32;
  bool cuts_along_k_ = false;
  GemmShape shape_;
  AnyOutput product_;  ///< The whole product's shape, with no data.
  std::optional<Products> products_;
  bool far_ = false;
  typename Products::Prepared prepared_;
};

}  // namespace detail
}  // namespace tilewright::dist
