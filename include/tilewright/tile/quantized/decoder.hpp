#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/tile/quantized/stream_bytes.hpp"

// A format as a run-time value. The layers above see only this, so they are compiled once for all
// formats, and a user's format runs in the ready operators.

namespace tilewright::tile::detail {

/// A format's tile functions on one target.
struct FormatKernels {
  void (*decode_floats)(const Encoded&, const Panels<f32, 1>&);
  void (*stream_floats)(const RowMajor<const f32>&, const Encoded&, const RowMajor<f32>&, Update);

  /// Used in batch-invariant mode. It is null for integer levels, which stream bytes instead.
  decltype(stream_floats) stream_floats_in_order = nullptr;

  // The remaining functions are null if the format's levels are not integers.

  /// Returns the form for activations with this `run` length, with or without `offsets`. Only a
  /// `general` format accepts offsets, or runs longer than a unit. With `superblocks`, which needs
  /// a format that has them, a product must begin and end where they do.
  ByteForm (*byte_form)(Index run, bool offsets, bool superblocks) = nullptr;
  void (*multiply_bytes)(const ByteRows&, const Encoded&, const RowMajor<f32>&, Update,
                         Lookahead&) = nullptr;
};

/// A format's properties and functions, with its type erased. DecoderOf builds one.
struct Decoder {
  std::string_view name;
  Index block_depth;
  Index block_bytes;
  Index group;
  bool multiplies_bytes;
  bool general;
  bool has_superblocks;
  bool zero_points;  ///< Whether its shared scales come with zero points.
  u8 zero_code;      ///< The code for zero, if it shares scales and has no zero points.

  FormatKernels (*kernels)(Isa);
  Index (*most_streamed_rows)(Isa, bool bytes);

  // These functions access one column of a block. A format that shares scales has the first two,
  // and any other has the last.
  void (*get_codes)(const std::byte* block, Index column, u8* codes) = nullptr;
  void (*set_codes)(std::byte* block, Index column, const u8* codes) = nullptr;
  void (*copy_column)(const std::byte* from, Index from_column, std::byte* to,
                      Index to_column) = nullptr;
};

template <formats::Format F>
class DecoderOf {
  using Is = Traits<F>;
  using Plain = arch::Portable::Vector;

  static constexpr bool general =
      Is::multiplies_bytes && Is::Codes::bits == 8 && Is::group == unit_depth;
  static constexpr Finish finish =
      std::same_as<decltype(std::declval<Unit<F, Plain>>().scaling(0, 0)), formats::Scale<Plain>>
          ? Finish::symmetric
          : Finish::affine;

  static constexpr Finish superblock_finish =
      Is::has_integer_offsets ? Finish::superblock : Finish::centred_superblock;

  template <class Atom>
  static ByteForm byte_form(Index run, bool offsets, bool superblocks) {
    using Operands = typename Atom::Operands;
    constexpr bool in_halves = Atom::burst != arch::detail::endless;
    constexpr int farthest = std::max(-Is::byte_offset, Is::largest + Is::byte_offset);
    static_assert(!Is::has_superblocks || Is::has_integer_offsets || !in_halves ||
                      farthest * 127 * Is::group / 2 < 1 << 15,
                  "Half a group of a super-block must sum to less than 2^15.");
    if (superblocks) {
      return {superblock_finish, Is::group, Operands::parts,
              Is::has_integer_offsets ? 1 : Is::byte_offset + Operands::centre, in_halves};
    }
    if (general && (run > unit_depth || offsets)) return {Finish::general, run, Operands::parts};
    return {finish, Is::group, Operands::parts,
            finish == Finish::symmetric ? Is::byte_offset + Operands::centre : 1};
  }

  template <class Atom>
  static void multiply(const ByteRows& a, const Encoded& b, const RowMajor<f32>& sums,
                       Update update, Lookahead& ahead) {
    const auto stage = [&](Range depth, Range columns, BytePanel<typename Atom::Operands>& panel) {
      decode_bytes<F, VectorAtom<Atom>>(b.slice(depth, columns), a.form(), panel);
    };
    if constexpr (general) {
      if (a.form().finish == Finish::general)
        return multiply_bytes<Atom, Finish::general, 0>(a, stage, sums, update, ahead);
    }
    const auto run = [&]<Finish Kind>() {
      if (a.rows() <= most_streamed_byte_rows<F, VectorAtom<Atom>>)
        return stream_bytes<F, VectorAtom<Atom>, Kind>(a, b, sums, update);
      multiply_bytes<Atom, Kind, Is::group>(a, stage, sums, update, ahead);
    };
    if constexpr (Is::has_superblocks) {
      if (a.form().finish == superblock_finish) return run.template operator()<superblock_finish>();
    }
    run.template operator()<finish>();
  }

  static FormatKernels kernels(Isa isa) {
    FormatKernels found{};
    AllTargets::dispatch(isa, [&]<class Target>(Target) {
      found = {&decode_floats<F, arch::Plain<Target>>, &stream_floats<F, arch::Plain<Target>>};
      if constexpr (Is::multiplies_bytes) {
        using Atom = typename Target::template ByteAtomFor<Is::largest>;
        found.byte_form = &byte_form<Atom>;
        found.multiply_bytes = &multiply<Atom>;
      } else {
        found.stream_floats_in_order = &stream_floats<F, arch::Plain<Target>, true>;
      }
    });
    return found;
  }

  static void get_codes(const std::byte* block, Index column, u8* codes) {
    reinterpret_cast<const F*>(block)->codes.get(column, codes);
  }
  static void set_codes(std::byte* block, Index column, const u8* codes) {
    reinterpret_cast<F*>(block)->codes.set(column, codes);
  }

  template <class Field>
  static void copy_field(const Field& from, Index from_column, Field& to, Index to_column) {
    if constexpr (std::is_arithmetic_v<std::remove_cvref_t<decltype(to[0])>> ||
                  Number<std::remove_cvref_t<decltype(to[0])>>) {
      to[static_cast<std::size_t>(to_column)] = from[static_cast<std::size_t>(from_column)];
    } else {
      for (std::size_t i = 0; i < std::size(to); ++i)
        copy_field(from[i], from_column, to[i], to_column);
    }
  }

  static void copy_column(const std::byte* from, Index from_column, std::byte* to,
                          Index to_column) {
    reinterpret_cast<F*>(to)->codes.copy(to_column, reinterpret_cast<const F*>(from)->codes,
                                         from_column);
    std::apply(
        [&](auto... field) {
          (copy_field(reinterpret_cast<const F*>(from)->*field, from_column,
                      reinterpret_cast<F*>(to)->*field, to_column),
           ...);
        },
        F::fields);
  }

 public:
  static constexpr Decoder value = [] {
    Decoder decoder{F::name,
                    Is::Codes::depth,
                    bytes_of<F>,
                    Is::group,
                    Is::multiplies_bytes,
                    general,
                    Is::has_superblocks && Is::multiplies_bytes,
                    SharesZeroPoints<F>,
                    static_cast<u8>(Is::zero),
                    &kernels,
                    &most_streamed_rows<F>};
    if constexpr (formats::detail::SharesScales<F>) {
      decoder.get_codes = &get_codes;
      decoder.set_codes = &set_codes;
    } else {
      decoder.copy_column = &copy_column;
    }
    return decoder;
  }();
};

/// Returns the Decoder of F. Instantiating this compiles the format's kernels for every target.
template <formats::Format F>
const Decoder& decoder_of() {
  return DecoderOf<F>::value;
}

}  // namespace tilewright::tile::detail
