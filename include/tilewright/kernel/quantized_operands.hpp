#pragma once

#include "tilewright/block/quantized_multipliers.hpp"
#include "tilewright/kernel/operands.hpp"

// Operands whose weights are quantised, or integers.

namespace tilewright::kernel::detail {

/// A's rows as bytes, in the shared workspace. No run of one scale crosses the end of a K step.
class SharedRows {
 public:
  SharedRows(const block::detail::ActivationRows& source, const GemmRecipe& recipe,
             std::byte* shared, const tile::detail::ByteForm& form)
      : rows_{source,
              {shared + recipe.prepared_a_offset(), source.all_rows(), recipe.work.shape.k, form}} {
  }

  static Index longest_run(const GemmRecipe& recipe) {
    const Index step = recipe.blocking.block.k;
    return step < recipe.work.shape.k ? std::gcd(step, tile::detail::longest_run)
                                      : tile::detail::longest_run;
  }

  const block::detail::PreparedRows& rows() const { return rows_; }

  template <class TargetList>
  void fill(Isa isa, f32 largest_code, Index worker, Index workers) const {
    TargetList::dispatch(isa, [&]<class Target>(Target) {
      rows_.source.encode<arch::Plain<Target>>(even_part(rows_.bytes.rows(), workers, worker),
                                               largest_code, rows_.bytes);
    });
  }

 private:
  block::detail::PreparedRows rows_;
};

/// Operands with quantised weights. A is floats, or bytes with scales. With two products, both
/// weights must have the same format and order of columns.
struct QuantizedOperands {
  static constexpr bool packed = true;

  AnyArray a;
  block::detail::Products<block::detail::QuantizedSource> b;
  std::optional<block::detail::RowScales> a_scales{};

  void describe(block::Workload& work) const {
    const tile::detail::Encoded& weights = b[0].weights;
    work.shape.k = weights.rows();
    work.b = {DType::u8, block::Storage::panels};
    work.encoding = {
        b[0].decoder->name,
        static_cast<double>(weights.panel_bytes) /
            static_cast<double>(tile::panel_width * std::max<Index>(weights.rows(), 1)),
        multiplies_bytes(),
        false,
        !a_scales,
        b[0].decoder->most_streamed_rows,
        b[0].decoder->multiplies_bytes,
        !a_scales && b[0].scales_by_superblock() && b[b.count - 1].scales_by_superblock()};
  }

  template <class Parts>
  void prepare(const GemmRecipe& recipe, std::byte* shared, Index worker, Index workers) const {
    const block::detail::ActivationRows source = rows();
    if (recipe.work.rounds_weights()) {
      return with_rounded_rows<Parts>(
          recipe, shared, [&]<class Atom>(Atom, const RowMajor<bf16>& all) {
            source.round<typename Atom::Target>(even_part(all.rows(), workers, worker), all);
          });
    }
    SharedRows(source, recipe, shared, form(recipe))
        .fill<typename Parts::TargetList>(recipe.isa, block::detail::largest_code(b[0].activations),
                                          worker, workers);
  }

  template <class Parts>
  void with_multiplier(const GemmRecipe& recipe, std::byte* shared,
                       const block::detail::WorkerContext& worker_context,
                       UseMultiplier use) const {
    const block::detail::ActivationRows source = rows();
    if (recipe.work.rounds_weights()) {
      return with_rounded_rows<Parts>(recipe, shared,
                                      [&]<class Atom>(Atom, const RowMajor<bf16>& all) {
                                        block::detail::RoundingMultiplier<Atom> multiplier(
                                            source, all, b, worker_context.tracer);
                                        use(multiplier);
                                      });
    }
    if (recipe.prepares()) {
      const SharedRows bytes(source, recipe, shared, form(recipe));
      block::detail::ByteMultiplier multiplier(bytes.rows(), b, recipe.isa, worker_context.tracer);
      return use(multiplier);
    }
    Parts::TargetList::dispatch(recipe.isa, [&]<class Target>(Target) {
      block::detail::DecodingMultiplier<arch::Plain<Target>> multiplier(source, b, recipe.scratch,
                                                                        worker_context);
      use(multiplier);
    });
  }

 private:
  block::detail::ActivationRows rows() const { return {a, a_scales, b[0].order}; }

  /// Calls `function(atom, rows)` with the memory for A's rows rounded to bf16.
  template <class Parts, class Function>
  void with_rounded_rows(const GemmRecipe& recipe, std::byte* shared,
                         const Function& function) const {
    const RowMajor<bf16> all = block::detail::spread_bf16_rows(
        rows().all_rows(), recipe.work.shape.k, shared + recipe.prepared_a_offset());
    Parts::TargetList::dispatch(recipe.isa, [&]<class Target>(Target) {
      using Atom = typename Target::template AtomFor<bf16, bf16>;
      if constexpr (Parts::fast_math && arch::HasMatrixUnit<Atom>) function(Atom{}, all);
    });
  }

  /// Whether to multiply in integers. Quantised activations that the integer multiply cannot take
  /// are converted to floats, which is just as exact.
  bool multiplies_bytes() const {
    const tile::detail::Decoder& decoder = *b[0].decoder;
    if (!a_scales) return b[0].activations != ActivationFormat::floating;
    return decoder.multiplies_bytes && rows().run() >= formats::unit_depth &&
           (!rows().has_offsets() || (decoder.general && b[0].order.empty()));
  }

  tile::detail::ByteForm form(const GemmRecipe& recipe) const {
    const bool offsets = rows().has_offsets();
    const bool streams = !offsets && a.rows() <= tile::detail::most_single_rows;
    const Index run = streams || recipe.work.batch_invariant
                          ? formats::unit_depth
                          : std::min({rows().run(), b[0].run, b[b.count - 1].run,
                                      SharedRows::longest_run(recipe)});
    const bool superblocks = recipe.work.encoding->superblocks &&
                             SharedRows::longest_run(recipe) == formats::superblock_depth;
    return b[0].decoder->kernels(recipe.isa).byte_form(run, offsets, superblocks);
  }
};

/// Operands that are plain matrices of i8 or u8.
struct IntegerOperands {
  static constexpr bool packed = false;

  AnyArray a;
  block::detail::Products<AnyArray> b;

  void describe(block::Workload& work) const {
    work.shape.k = round_up(work.shape.k, formats::unit_depth);
    work.b = {b[0].dtype(), block::Storage::panels, false, b[0].layout().batch_count()};
    work.encoding = {name_of(b[0].dtype()), 1, true, true};
  }

  template <class Parts>
  void prepare(const GemmRecipe& recipe, std::byte* shared, Index worker, Index workers) const {
    with_rows<Parts>(recipe, shared, [&](auto /*atom*/, const SharedRows& rows) {
      rows.fill<typename Parts::TargetList>(recipe.isa, 0, worker, workers);
    });
  }

  template <class Parts>
  void with_multiplier(const GemmRecipe& recipe, std::byte* shared,
                       const block::detail::WorkerContext& worker_context,
                       UseMultiplier use) const {
    with_rows<Parts>(recipe, shared, [&]<class Atom>(Atom, const SharedRows& rows) {
      block::detail::IntegerMultiplier<Atom> multiplier(rows.rows(), b, worker_context.tracer);
      use(multiplier);
    });
  }

 private:
  template <class Parts, class Function>
  void with_rows(const GemmRecipe& recipe, std::byte* shared, const Function& function) const {
    const std::optional<block::detail::RowScales> no_scales;
    const block::detail::ActivationRows source(a, no_scales, {});
    Parts::TargetList::dispatch(recipe.isa, [&]<class Target>(Target) {
      using Atom = typename Target::template ByteAtomFor<255>;
      function(Atom{}, SharedRows(source, recipe, shared,
                                  {tile::detail::Finish::exact, SharedRows::longest_run(recipe),
                                   Atom::Operands::parts}));
    });
  }
};

}  // namespace tilewright::kernel::detail
