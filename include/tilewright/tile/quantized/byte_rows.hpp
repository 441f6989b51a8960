#pragma once

#include "tilewright/tile/format.hpp"
#include "tilewright/tile/lanes.hpp"
#include "tilewright/tile/vector_math.hpp"

// Activations as signed bytes. They are multiplied in runs along K, over each of which neither
// their scale nor the weights' changes, so that a run's dot product is an exact integer.

namespace tilewright::tile::detail {

/// How a run's dot product is added to its total. From `symmetric` to `general`, each kind handles
/// more terms than the one before. Where the extra terms are zero, `general` gives the same bits as
/// `affine`, but `symmetric` rounds differently.
enum class Finish : std::uint8_t {
  /// The activations have one scale for each super-block of the weights. A run is only multiplied
  /// by its integer scale, and the other terms are applied once for the super-block.
  superblock,

  /// Like `superblock`, for weights with a constant zero and no offsets. A run's partial sum starts
  /// from the term for that zero, so it is small enough to stay in 16 bits for the whole run.
  centred_superblock,

  symmetric,  ///< The weights' zero is a constant, premultiplied into the activations' sum.
  affine,     ///< The weights have offsets.
  general,    ///< The activations may have offsets too, and a run may have any length.
  exact,      ///< Like `general`, but the scales are 1 and the total is an i32.
};

constexpr bool has_superblocks(Finish kind) { return kind <= Finish::centred_superblock; }

/// Every term of an exact run of this length is below 2^24, and so exact in f32.
inline constexpr Index longest_run = 256;

/// The form in which a multiply needs its activations.
struct ByteForm {
  Finish finish;
  Index run;
  Index code_bytes;
  f32 sum_factor = 1;

  /// Whether the atom's partial sums are two of 16 bits in a lane, each for half of every quad.
  bool sums_in_halves = false;

  /// How many activations share a scale, when floats are quantised.
  Index scale_depth() const {
    return has_superblocks(finish) ? formats::superblock_depth : formats::unit_depth;
  }
};

/// The terms of one run of activations. An activation is code × scale + offset.
struct RunTerms {
  f32 scale;
  f32 sum;  ///< The sum of the codes × scale × the form's sum_factor.
  f32 offset;

  /// A centred super-block's activations have no offset. It holds the bits to start a sum from.
  const f32& start() const { return offset; }
};

/// A view of rows that each hold their codes, and then their runs' terms.
class ByteRows {
 public:
  /// Returns the most bytes that a row can need in any ByteForm.
  static constexpr Index most_row_bytes(Index depth) { return row_bytes_for(depth, 16, 2); }

  ByteRows(std::byte* memory, Index rows, Index depth, const ByteForm& form)
      : form_(form),
        codes_(memory),
        terms_(memory + round_up(depth, cache_line_bytes) * form.code_bytes),
        row_bytes_(row_bytes_for(depth, form.run, form.code_bytes)),
        rows_(rows),
        depth_(depth) {}

  const ByteForm& form() const { return form_; }
  Index rows() const { return rows_; }
  Index depth() const { return depth_; }
  Index row_bytes() const { return row_bytes_; }

  std::byte* codes(Index row) const { return codes_ + row * row_bytes_; }
  RunTerms* terms(Index row) const {
    return reinterpret_cast<RunTerms*>(terms_ + row * row_bytes_);
  }

  /// Returns a part of the rows. `depth` must begin at the start of a run.
  ByteRows slice(Range rows, Range depth) const {
    ByteRows part = *this;
    part.codes_ = codes(rows.begin) + depth.begin * form_.code_bytes;
    const int run_bits = std::countr_zero(static_cast<std::uint64_t>(form_.run));
    part.terms_ = reinterpret_cast<std::byte*>(terms(rows.begin) + (depth.begin >> run_bits));
    part.rows_ = rows.size;
    part.depth_ = depth.size;
    return part;
  }

 private:
  /// A row takes an odd number of cache lines, so that the rows spread over all the cache sets.
  static constexpr Index row_bytes_for(Index depth, Index run, Index code_bytes) {
    const Index bytes =
        round_up(depth, cache_line_bytes) * code_bytes + ceil_div(depth, run) * bytes_of<RunTerms>;
    return (ceil_div(bytes, cache_line_bytes) | 1) * cache_line_bytes;
  }

  ByteForm form_;
  std::byte* codes_;
  std::byte* terms_;
  Index row_bytes_;
  Index rows_;
  Index depth_;
};

/// Returns the scale that maps a row's largest magnitude to `largest_code`. The scale is not finite
/// if any value is not. Use it inside `Target::enter`.
template <arch::Vector V, class Row>
TILEWRIGHT_INLINE inline f32 scale_for(const Row& row, f32 largest_code) {
  V largest = V::splat(0);
  for_each_in_row<V>(0, {0, row.columns()}, [&](const auto& lanes) TILEWRIGHT_INLINE {
    const V value = lanes.read(row);
    largest = at_least(largest, if_equal(value, value, abs(value), V::splat(infinity)));
  });
  return max_lanes(largest) / largest_code;
}

/// Returns 1 / scale, or 0 if the scale is too small to invert, so that its codes become zero.
inline f32 inverse_of(f32 scale) {
  return scale >= std::numeric_limits<f32>::min() ? 1 / scale : 0;
}

/// Scales `values` in place to the range of the codes, and sets the row's runs' scales.
template <class Target>
void quantize_row(f32* values, f32 largest_code, const ByteRows& row) {
  using V = typename Target::Vector;
  Target::enter([=]() TILEWRIGHT_INLINE {
    RunTerms* terms = row.terms(0);
    const Index depth = row.form().scale_depth();
    for (Index k = 0; k < row.depth(); k += depth) {
      const auto group = row_major(values + k, 1, depth);
      const f32 scale = scale_for<V>(group, largest_code);
      const f32 inverse = inverse_of(scale);
      for_each_in_row<V>(0, {0, depth}, [&](const auto& lanes) TILEWRIGHT_INLINE {
        lanes.write(lanes.read(group) * inverse, group);
      });
      for (Index done = 0; done < depth; done += row.form().run) *terms++ = {scale, 0, 0};
    }
  });
}

/// Returns the partial sum that an atom would make of a run's codes and weights that all equal the
/// form's `sum_factor`. Each lane of `sums` has added up codes from one place of the quads.
template <arch::Vector V>
TILEWRIGHT_INLINE inline f32 starting_sum(const V& sums, const ByteForm& form) {
  static constexpr f32 in_low_half[16]{1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
  const auto word = [&](const V& part) TILEWRIGHT_INLINE {
    return static_cast<std::uint32_t>(static_cast<i32>(sum_lanes(part) * form.sum_factor));
  };
  if (!form.sums_in_halves) return std::bit_cast<f32>(word(sums));
  const std::uint32_t low = word(sums * V::load(in_low_half));
  return std::bit_cast<f32>((low & 0xffff) | (word(sums) - low) << 16);
}

/// Rounds `values` - `shift` to a row's codes and sets its runs' sums. Set the scales first.
template <class Target>
void store_codes(const f32* values, f32 shift, const ByteRows& row) {
  using V = typename Target::Vector;
  constexpr Index line = 16;
  Target::enter([=]() TILEWRIGHT_INLINE {
    const ByteForm form = row.form();
    std::byte* const codes = row.codes(0);
    RunTerms* terms = row.terms(0);
    for (Index first = 0; first < row.depth(); first += form.run, ++terms) {
      V sum = V::splat(0);
      for (Index k = first; k < std::min(first + form.run, row.depth()); k += line) {
        TILEWRIGHT_UNROLL
        for (Index lane = 0; lane < line; lane += V::lanes) {
          const V words = floats_to_words(V::load(values + k + lane) - shift);
          sum = add_words(sum, words);
          if (form.code_bytes == 1) {
            words.store_low_bytes(codes + k + lane);
          } else {
            std::array<i8, V::lanes> bytes;
            words.store_low_bytes(bytes.data());
            std::array<std::int16_t, V::lanes> halves;
            std::copy(bytes.begin(), bytes.end(), halves.begin());
            tilewright::detail::write_unaligned(codes + 2 * (k + lane), halves);
          }
        }
      }
      if (form.finish == Finish::centred_superblock) {
        terms->offset = starting_sum(words_to_floats(sum), form);
      } else {
        terms->sum = sum_lanes(words_to_floats(sum)) * form.sum_factor * terms->scale;
      }
    }
    const Index padding = round_up(row.depth(), cache_line_bytes) - row.depth();
    std::fill_n(codes + row.depth() * form.code_bytes, padding * form.code_bytes, std::byte{});
  });
}

}  // namespace tilewright::tile::detail
