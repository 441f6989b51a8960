#pragma once

#include "tilewright/block/float_multiplier.hpp"
#include "tilewright/block/quantized_multipliers.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"

// The three kinds of operands that a GEMM multiplies. Each has
// - `a` and `b`;
// - `describe(work)`, which adds to a Workload what it knows of B and of the arithmetic;
// - `prepare<Parts>(recipe, shared, worker, workers)`, one worker's share of the copies that are
//   made before any multiply, if `recipe.prepares()`;
// - `with_multiplier<Parts>(recipe, shared, station, use)`, for one worker's main loop.

namespace tilewright::kernel::detail {

using UseMultiplier = FunctionRef<void(block::detail::Multiplier&)>;

inline block::Storage storage_of(const ArrayLayout& layout) {
  if (layout.stride(0) == 1) return block::Storage::rows;
  if (layout.stride(1) == 1 || layout.extent(1) <= 1) return block::Storage::columns;
  return layout.extent(0) <= 1 ? block::Storage::rows : block::Storage::scattered;
}

inline block::OperandForm form_of(const AnyArray& array) {
  const ArrayLayout& layout = array.layout();
  const block::Storage storage = storage_of(layout);
  const Index stride = layout.stride(storage == block::Storage::columns ? 0 : 1);
  return {array.dtype(), storage, block::aliases_in_cache(stride * element_bytes(array.dtype())),
          layout.batch_count()};
}

/// Source is an Array or a PackedSource.
template <Element A, class Source>
struct FloatOperands {
  using B = std::remove_const_t<typename Source::Value>;
  static constexpr bool packed = std::same_as<Source, block::detail::PackedSource<B>>;

  Array<const A> a;
  block::detail::Products<Source> b;

  void describe(block::Workload& work) const {
    if constexpr (packed) {
      work.b = {dtype_of<B>, block::Storage::panels};
    } else {
      work.b = form_of(b[0]);
      if (b.count > 1 && storage_of(b[1].layout()) != work.b.storage)
        work.b.storage = block::Storage::scattered;
    }
  }

  template <class Parts>
  void prepare(const GemmRecipe& recipe, std::byte* shared, Index worker, Index workers) const {
    repacked(recipe, shared,
             [&](const block::detail::Repacked& copy) { copy.fill(worker, workers); });
  }

  template <class Parts>
  void with_multiplier(const GemmRecipe& recipe, std::byte* shared,
                       const block::detail::Station& station, UseMultiplier use) const {
    if (!recipe.prepares()) return multiply<Parts>(recipe, station, use);
    repacked(recipe, shared, [](const block::detail::Repacked&) {
    }).template multiply<Parts>(recipe, station, use);
  }

 private:
  /// With the copies that `recipe` has in `shared`, each of which is shown to `visit`.
  FloatOperands repacked(const GemmRecipe& recipe, std::byte* shared,
                         FunctionRef<void(const block::detail::Repacked&)> visit) const {
    FloatOperands result = *this;
    const auto replace = [&]<class T>(Array<const T>& array, block::Storage storage, Index offset) {
      const block::detail::Repacked copy(array, storage, shared + offset);
      visit(copy);
      array = copy.array().as<T>();
    };
    if (recipe.blocking.repack_a)
      replace(result.a, recipe.work.a.storage, recipe.prepared_a_offset());
    if constexpr (!packed) {
      for (int i = 0; recipe.blocking.repack_b && i < b.count; ++i) {
        replace(result.b.sources.data()[i], recipe.work.b.storage, recipe.prepared_b_offset(i));
      }
    }
    return result;
  }

  template <class Parts>
  void multiply(const GemmRecipe& recipe, const block::detail::Station& station,
                UseMultiplier use) const {
    const auto with_atom = [&]<class Atom>(Atom) {
      const auto with = [&]<class Left, class Right>(const Array<const Left>& left,
                                                     const block::detail::Products<Right>& right) {
        block::detail::FloatMultiplier<Atom, Left, Right, typename Parts::Copies> multiplier(
            left, right, recipe.blocking, recipe.scratch, station);
        use(multiplier);
      };
      if constexpr (!packed) {
        if (recipe.blocking.transposed)
          return with(b[0].transposed(), block::detail::Products<Array<const A>>{{a.transposed()}});
      }
      with(a, b);
    };
    Parts::TargetList::dispatch(recipe.isa, [&]<class Target>(Target) {
      if constexpr (Parts::fast_math) {
        using Fast = typename Target::template AtomFor<bf16, bf16>;
        if constexpr (Fast::depth > 1) {
          if (recipe.work.fast_math) return with_atom(Fast{});
        }
      }
      with_atom(typename Target::template AtomFor<A, B>{});
    });
  }
};

/// A's rows in the shared workspace. No run is cut by a K step.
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

/// A is floats, or bytes with scales. With two products, the weights have one format and order.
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
        multiplies_bytes(), false};
  }

  template <class Parts>
  void prepare(const GemmRecipe& recipe, std::byte* shared, Index worker, Index workers) const {
    const block::detail::ActivationRows source = rows();
    SharedRows(source, recipe, shared, form(recipe))
        .fill<typename Parts::TargetList>(recipe.isa, block::detail::largest_code(b[0].activations),
                                          worker, workers);
  }

  template <class Parts>
  void with_multiplier(const GemmRecipe& recipe, std::byte* shared,
                       const block::detail::Station& station, UseMultiplier use) const {
    const block::detail::ActivationRows source = rows();
    if (recipe.prepares()) {
      const SharedRows bytes(source, recipe, shared, form(recipe));
      block::detail::ByteMultiplier multiplier(bytes.rows(), b, recipe.isa, station.tracer);
      return use(multiplier);
    }
    Parts::TargetList::dispatch(recipe.isa, [&]<class Target>(Target) {
      block::detail::DecodingMultiplier<arch::Plain<Target>> multiplier(source, b, recipe.scratch,
                                                                        station);
      use(multiplier);
    });
  }

 private:
  block::detail::ActivationRows rows() const { return {a, a_scales, b[0].order}; }

  /// Bytes that the integer multiply cannot take go back to floats, which is as exact.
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
    return b[0].decoder->kernels(recipe.isa).byte_form(run, offsets);
  }
};

/// Matrices of i8 or u8.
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
                       const block::detail::Station& station, UseMultiplier use) const {
    with_rows<Parts>(recipe, shared, [&]<class Atom>(Atom, const SharedRows& rows) {
      block::detail::IntegerMultiplier<Atom> multiplier(rows.rows(), b, station.tracer);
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
