#pragma once

#include "tilewright/aicore/launch/activations.hpp"

namespace tilewright::aicore::detail {

/// Rows that share their weights, such as one expert's tokens.
struct Group {
  Range rows;                  ///< Of the activations.
  std::vector<Range> results;  ///< The runs of the output's rows that they go to, end to end.
  const Weights* weights;
  const Weights* second = nullptr;  ///< For a second product of the same rows.
  Index number = 0;                 ///< The epilogue's arrays are read this far along their batch.
};

/// out = formula(x × wᵀ) for groups of rows, as tile programs. It is the product of every fused
/// operator on a chip. Everything is borrowed.
struct GroupedProducts {
  Kernel& kernel;
  Activations x;
  AnyOutput out;
  const Formula& formula;
  Index card = 0;
  RuntimeSwizzle swizzle{3};
  const schedule::detail::AnySchedule* schedule = nullptr;  ///< By default, blocks stay whole.
  Range columns{0, out.columns()};                          ///< Those that are computed.
  std::optional<Index> width{};                             ///< Of a block.

  void add(std::span<const Group> groups) const {
    static constexpr schedule::DataParallel<> whole;
    const CubeTiling& cube = kernel.cube_tiling();
    Index rows = 0;
    Index blocks = 0;
    for (const Group& group : groups) {
      rows += group.rows.size;
      blocks += ceil_div(group.rows.size, cube.rows);
    }
    const Index chosen = width.value_or(block_width(rows, columns.size, blocks));
    for (const Group& group : groups) {
      kernel.launch(
          schedule != nullptr ? *schedule : schedule::detail::AnySchedule(whole),
          {.rows = {group.rows.size, cube.rows},
           .columns = {columns.size, chosen},
           .depth = {group.weights->k, cube.depth_for(x.values.dtype())}},
          [&](Worker& worker, Item item) {
            item.columns.begin += columns.begin;
            compute(worker, item, group);
          },
          card, swizzle);
    }
  }

  /// Narrows the blocks of a product with `n` columns, unless their size is given, if that gives
  /// idle cores enough work to pay for reading x more often. Its rows may be in more `blocks` than
  /// usual.
  Index block_width(Index rows, Index n, Index blocks = 1) const {
    const CubeTiling& cube = kernel.cube_tiling();
    if (kernel.options().l1_tile) return cube.columns;
    blocks = std::max({blocks, ceil_div(rows, cube.rows), Index{1}});
    const Index height = round_up(ceil_div(rows, blocks), fractal_lines);
    const std::array widths{cube.columns, cube.columns / 2, cube.columns / 4};
    return *std::ranges::min_element(widths, {}, [&](Index own) {
      return ceil_div(blocks * ceil_div(n, own), kernel.cores()) * (height + own);
    });
  }

 private:
  void compute(Worker& worker, const Item& item, const Group& group) const {
    const Range rows = group.rows.part(item.rows.begin, item.rows.size);
    const Index wide = item.columns.size;
    const Index packed = values_in(x.values.dtype());
    const bool is_whole = item.is_first && item.is_last;
    const Index count = group.second != nullptr ? 2 : 1;
    const Handle state = is_whole ? worker.tile(0, 0) : worker.state(rows.size, count * wide);
    const auto multiply = [&](const Weights& w, Index number) {
      const Handle sums =
          is_whole ? worker.tile(rows.size, wide) : state.columns({number * wide, wide});
      std::optional<View<const void>> exponents;
      if (x.is_mx())
        exponents = view(*x.scales).rows(rows).columns(
            {item.depth.begin / mx_block, item.depth.size / mx_block});
      worker.multiply_weights(
          sums,
          view(x.values).rows(rows).columns({item.depth.begin / packed, item.depth.size / packed}),
          w, item.columns, item.depth, item.continues, exponents);
      return sums;
    };
    const Handle first = multiply(*group.weights, 0);
    const Handle second = count > 1 ? multiply(*group.second, 1) : first;
    const auto merge = [&](const Handle& into, const Handle& from) {
      worker.assign(into, into + from);
    };
    if (!is_whole && !worker.combine(state, merge)) return;
    if (x.scales && !x.is_mx()) {
      const Handle scales = worker.load(view(*x.scales).rows(rows));
      worker.assign(first, first * scales);
      if (count > 1) worker.assign(second, second * scales);
    }
    store(worker, item, group, first, second);
  }

  void store(Worker& worker, const Item& item, const Group& group, const Handle& first,
             const Handle& second) const {
    std::vector<Range> runs;
    for (Index top = 0; const Range run : group.results) {
      const Range own = intersection(item.rows, {top, run.size});
      if (own.size > 0) runs.push_back(run.part(own.begin - top, own.size));
      top += run.size;
    }
    const View<void> to = view(out).columns(item.columns);
    if (formula.is_identity()) return worker.store_runs(to, runs, first);
    for (Index top = 0; const Range run : runs) {
      const Range own{std::exchange(top, top + run.size), run.size};
      worker.store_through(to.rows(run), first.rows(own), second.rows(own), formula, group.number);
    }
  }
};

/// One product whose operands need the vector cores, as a Gemm or `linear` has it.
struct FusedProduct {
  Activations x;
  const Norm* norm = nullptr;
  ActivationFormat activations = ActivationFormat::automatic;

  /// For each matrix of `out`, or else for all: its weights, and any for the second product.
  std::vector<Weights> weights{};
  std::vector<Weights> second{};

  AnyOutput out{};
  Formula formula{};

  void add_to(Kernel& kernel, RuntimeSwizzle swizzle,
              const schedule::detail::AnySchedule* schedule) const {
    if (out.layout().empty()) return;
    kernel.arrays().declare("a", x.values);
    kernel.arrays().declare("out", out);
    const Activations rows = prepare(kernel);
    const ArrayLayout& all = out.layout();
    const bool is_one = weights.size() == 1 && x.values.layout().batch_count() == all.batch_count();
    const Index height = is_one ? view(out).height() : out.rows();
    std::vector<Group> groups;
    for (Index matrix = 0; matrix < (is_one ? 1 : all.batch_count()); ++matrix) {
      const Index own = weights.size() > 1 ? matrix : 0;
      groups.push_back({{x.values.layout().batch_number(all.batch_index(matrix)) * height, height},
                        {{matrix * height, height}},
                        &nth(weights, own),
                        second.empty() ? nullptr : &nth(second, own)});
    }
    GroupedProducts{kernel, rows, out, formula, 0, swizzle, schedule}.add(groups);
  }

 private:
  Activations prepare(Kernel& kernel) const {
    if (!is_element(x.values.dtype())) return x;
    const Activations rows =
        prepare_activations(kernel, "the prepared rows of a", x.values, std::nullopt, norm,
                            value_of(rounding_for(weights[0], activations, kernel.options())));
    if (rows.values.data() != x.values.data()) kernel.barrier();
    return rows;
  }
};

}  // namespace tilewright::aicore::detail
