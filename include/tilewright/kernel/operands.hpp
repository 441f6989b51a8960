#pragma once

#include "tilewright/block/activation_rows.hpp"
#include "tilewright/block/float_multiplier.hpp"
#include "tilewright/kernel/gemm_recipe.hpp"

// Floating-point operands. They, and the two kinds in quantized_operands.hpp, each have
// - `a` and `b`;
// - `describe(work)`, which adds to a Workload what it knows of B and of the arithmetic;
// - `prepare<Parts>(recipe, shared, worker, workers)`, one worker's share of the copies that are
//   made before any multiply, if `recipe.prepares()`;
// - `with_multiplier<Parts>(recipe, shared, worker_context, use)`, for one worker's main loop.

namespace tilewright::kernel::detail {

using UseMultiplier = FunctionRef<void(block::detail::Multiplier&)>;

/// Returns which of a matrix's axes is contiguous, if either is.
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

/// The operands of a product of floats. Source, the type of B, is an Array or a PackedSource.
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
    if (recipe.work.converts_a()) {
      return with_rounding_atom<Parts>(recipe.isa, [&]<class Atom>(Atom) {
        const AnyArray given = a;
        const std::optional<block::detail::RowScales> no_scales;
        const block::detail::ActivationRows source(given, no_scales, {});
        source.round<typename Atom::Target>(
            even_part(source.all_rows(), workers, worker),
            block::detail::spread_bf16_rows(source.all_rows(), a.columns(),
                                            shared + recipe.prepared_a_offset()));
      });
    }
    repacked(recipe, shared,
             [&](const block::detail::Repacked& copy) { copy.fill(worker, workers); });
  }

  template <class Parts>
  void with_multiplier(const GemmRecipe& recipe, std::byte* shared,
                       const block::detail::WorkerContext& worker_context,
                       UseMultiplier use) const {
    if (recipe.work.converts_a()) {
      const AnyArray copy =
          block::detail::spread_rows(a.layout(), DType::bf16, shared + recipe.prepared_a_offset());
      return with_rounding_atom<Parts>(recipe.isa, [&]<class Atom>(Atom) {
        use_multiplier<Parts, Atom>(copy.as<bf16>(), b, recipe, worker_context, use);
      });
    }
    if (!recipe.prepares()) return multiply<Parts>(recipe, worker_context, use);
    const FloatOperands copies = repacked(recipe, shared, [](const block::detail::Repacked&) {});
    copies.template multiply<Parts>(recipe, worker_context, use);
  }

 private:
  /// Whether fast maths rounds A in advance. It must agree with `Workload::converts_a`.
  static constexpr bool can_convert_a = packed && !std::same_as<A, bf16>;

  /// Calls `function` with the bf16 atom, which every workload that converts A has.
  template <class Parts>
  static void with_rounding_atom(Isa isa, const auto& function) {
    Parts::TargetList::dispatch(isa, [&]<class Target>(Target) {
      using Fast = typename Target::template AtomFor<bf16, bf16>;
      if constexpr (Parts::fast_math && can_convert_a && Fast::depth > 1) function(Fast{});
    });
  }

  template <class Parts, class Atom, class Left, class Right>
  static void use_multiplier(const Array<const Left>& left,
                             const block::detail::Products<Right>& right, const GemmRecipe& recipe,
                             const block::detail::WorkerContext& worker_context,
                             UseMultiplier use) {
    block::detail::FloatMultiplier<Atom, Left, Right, typename Parts::Copies> multiplier(
        left, right, recipe.blocking, recipe.scratch, worker_context);
    use(multiplier);
  }

  /// Returns operands that point to the repacked copies in `shared`, and calls `visit` on each.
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
  void multiply(const GemmRecipe& recipe, const block::detail::WorkerContext& worker_context,
                UseMultiplier use) const {
    const auto with_atom = [&]<class Atom>(Atom) {
      const auto with = [&](const auto& left, const auto& right) {
        use_multiplier<Parts, Atom>(left, right, recipe, worker_context, use);
      };
      if constexpr (!packed) {
        if (recipe.blocking.transposed)
          return with(b[0].transposed(), block::detail::Products<Array<const A>>{{a.transposed()}});
      }
      with(a, b);
    };
    Parts::TargetList::dispatch(recipe.isa, [&]<class Target>(Target) {
      if constexpr (Parts::fast_math && !can_convert_a) {
        using Fast = typename Target::template AtomFor<bf16, bf16>;
        if constexpr (Fast::depth > 1) {
          if (recipe.work.fast_math) return with_atom(Fast{});
        }
      }
      with_atom(typename Target::template AtomFor<A, B>{});
    });
  }
};

}  // namespace tilewright::kernel::detail
