#include "cache_range.hpp"

#include <charconv>
#include <mutex>

#include "../rows/heads.hpp"
#include "tilewright/tile/vector_math.hpp"

namespace tilewright::ops::detail {
namespace {

/// The numbers that round to a finite value of a type lie strictly between these.
struct StoredRange {
  f32 below;
  f32 above;
  std::string_view text;
};

StoredRange range_of(const CacheWrite& side) {
  constexpr f32 infinity = std::numeric_limits<f32>::infinity();
  constexpr StoredRange of_bf16{-0x1.ffp127F, 0x1.ffp127F, "-3.39e+38 to 3.39e+38"};
  // A chosen scale is rounded, so its product with the largest code needs this little headroom.
  if (side.chooses_scales) return of_bf16;
  switch (side.stored.dtype()) {
    case DType::f16:
      return {-65520, 65520, "-65504 to 65504"};
    case DType::bf16:
      return of_bf16;
    case DType::i8:
      return {-128.50002F, 127.5F, "-128 to 127"};  // -128.5 is a tie that goes to -128.
    case DType::f8_e4m3:
      return {-464.00003F, 464.00003F, "-448 to 448"};  // 464 is a tie that goes to 448.
    case DType::f8_e5m2:
      return {-61440, 61440, "-57344 to 57344"};
    default:
      return {-infinity, infinity, "-3.4e+38 to 3.4e+38"};
  }
}

std::string number_text(f32 value) {
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

/// The largest magnitude in a matrix, or NaN if an element is not finite.
template <class Target>
f32 largest_in(const AnyArray& array, const Place& place) {
  using V = typename Target::Vector;
  f32 result = 0;
  array.visit(place, [&](const auto& matrix) {
    Target::enter([&result, matrix]() TILEWRIGHT_INLINE {
      V largest = V::splat(0);
      V zeros = V::splat(0);  // Zero times a number that is not finite is NaN.
      for (Index row = 0; row < matrix.rows(); ++row) {
        V own = V::splat(0);  // A separate dependency chain lets rows overlap in time.
        V own_zeros = V::splat(0);
        tile::for_each_in_row<V>(row, {0, matrix.columns()},
                                 [&](const auto& lanes) TILEWRIGHT_INLINE {
                                   const V size = tile::abs(lanes.read(matrix));
                                   own = if_less(own, size, size, own);
                                   own_zeros = own_zeros + size * V::splat(0);
                                 });
        largest = at_least(largest, own);
        zeros = zeros + own_zeros;
      }
      result = max_lanes(largest) + sum_lanes(zeros);
    });
  });
  return result;
}

/// Checks one token of one side.
template <class Target>
class TokenCheck {
 public:
  TokenCheck(const CacheWrite& side, Index token, Index slot)
      : side_(side), range_(range_of(side)), token_(token), slot_(slot) {}

  /// Tests an upper bound, in one pass over the token. If it fails, `check_each` must decide.
  bool surely_fits() const {
    const AnyArray& x = side_.tokens;
    f32 bound = largest_in<Target>(x, {{token_}, {0, x.rows()}, {0, x.columns()}});
    // A rotated element is a sum of two products, and the rest of a head is kept.
    if (side_.rope != nullptr) bound *= std::max(2.001F * largest_angle_term(), 1.0F);
    const bool by_head = has_fixed_scales() && side_.scales->layout().stride(1) != 0;
    for (Index head = 0; head < (by_head ? x.rows() : 1); ++head) {
      const f32 own = scale(head);
      if (!std::isnormal(own) || !(bound * (1 / std::abs(own)) < range_.above)) return false;
    }
    return true;
  }

  /// Checks each element exactly, with the same arithmetic as the write.
  [[gnu::noinline]] Status check_each() const {
    Status status;
    for_each_head<Target>(side_.tokens, token_, {0, side_.tokens.rows()}, side_.rope,
                          [&](Index head, const f32* values) {
                            if (status.ok()) status = check_head(head, values);
                          });
    return status;
  }

 private:
  bool has_fixed_scales() const { return side_.scales && !side_.chooses_scales; }

  /// Whether `value` is NaN or infinite, and the cache would store it as such and not as a number.
  bool keeps(f32 value) const {
    if (std::isfinite(value)) return false;
    const DType dtype = side_.stored.dtype();
    return side_.chooses_scales || is_element(dtype) || (std::isnan(value) && dtype != DType::i8);
  }

  f32 scale(Index head) const {
    if (!has_fixed_scales()) return 1;
    return side_.scales->first_at({token_at(side_.stored, slot_), {head, 1}, {0, 1}});
  }

  f32 largest_angle_term() const {
    const AnyArray& table = side_.rope->table;
    return largest_in<Target>(
        table, {{}, {side_.rope->positions.data()[token_], 1}, {0, table.columns()}});
  }

  f32 given(Index head, Index column) const {
    return side_.tokens.first_at({{token_}, {head, 1}, {column, 1}});
  }

  bool is_rotated(Index column) const {
    return side_.rope != nullptr && column >= side_.rope->offset &&
           column < side_.rope->offset + side_.rope->table.columns();
  }

  /// Whether an element was rotated from finite numbers alone.
  bool is_rotated_from_finite(Index head, Index column) const {
    if (!is_rotated(column)) return false;
    const Rope& rope = *side_.rope;
    const Index pairs = rope.table.columns() / 2;
    const Index own = column - rope.offset;
    const Index pair = rope.interleaved ? own / 2 : own % pairs;
    const Index partner = rope.interleaved ? own ^ 1 : (own + pairs) % (2 * pairs);
    const auto term = [&](Index number) {
      return rope.table.first_at({{}, {rope.positions.data()[token_], 1}, {number, 1}});
    };
    return std::isfinite(given(head, column)) &&
           std::isfinite(given(head, rope.offset + partner)) && std::isfinite(term(pair)) &&
           std::isfinite(term(pairs + pair));
  }

  Status check_head(Index head, const f32* values) const {
    const f32 own = scale(head);
    const bool divides = std::isnormal(own);
    const f32 inverse = 1 / own;
    const Index size = side_.tokens.columns();
    const f32 largest = largest_in<Target>(row_major(values, 1, size), {{}, {0, 1}, {0, size}});
    if (divides && largest * std::abs(inverse) < range_.above) return {};

    for (Index column = 0; column < size; ++column) {
      const f32 value = read_element(values + column);
      const f32 code = value * inverse;
      if (divides ? code > range_.below && code < range_.above : value == 0) continue;
      if (!keeps(value) || is_rotated_from_finite(head, column))
        return refusal(head, column, value);
    }
    return {};
  }

  Status refusal(Index head, Index column, f32 value) const {
    const f32 own = scale(head);
    std::string what = number_text(given(head, column));
    if (is_rotated(column)) what += ", and " + number_text(value) + " once rotated";
    const auto because = [&](const auto&... cause) {
      return invalid_value(side_.name, "[", token_, ", ", head, ", ", column, "] is ", what,
                           cause...);
    };
    if (!std::isnormal(own)) {
      return because(", and its ", side_.name, "_scale is ", number_text(own),
                     "; that must be finite, and large enough to divide by");
    }
    const std::string_view type = name_of(side_.stored.dtype());
    if (has_fixed_scales()) {
      return because("; divided by its ", side_.name, "_scale of ", number_text(own),
                     ", it must be from ", range_.text, " for a cache of ", type,
                     ". Give a larger scale");
    }
    const DType dtype = side_.stored.dtype();
    return because("; it must be from ", range_.text, " for a cache of ", type,
                   dtype == DType::f16                         ? ". Use a cache of bf16 or f32"
                   : is_element(dtype) || side_.chooses_scales ? ""
                                                               : ". Give the cache a scale");
  }

  const CacheWrite& side_;
  StoredRange range_;
  Index token_;
  Index slot_;
};

/// Whether the cache can hold every value of the tokens' type, so that no check is needed.
bool always_fits(const CacheWrite& side) {
  if (side.rope != nullptr || (side.scales && !side.chooses_scales)) return false;
  const DType from = side.tokens.dtype();
  const DType to = side.stored.dtype();
  if (side.chooses_scales || to == DType::bf16) return from != DType::f32;
  return from == to || to == DType::f32;
}

}  // namespace

Status check_range(std::span<const CacheWrite> sides, std::span<const Index> slots,
                   FunctionRef<GraphArrays()> arrays, const Context& context) {
  if (std::ranges::all_of(sides, always_fits)) return {};
  Index bytes = 0;
  for (const CacheWrite& side : sides)
    bytes += side.tokens.rows() * side.tokens.columns() * element_bytes(side.tokens.dtype());

  const auto check = [sides, slots]<class Target>(Target,
                                                  Range tokens) -> std::pair<Index, Status> {
    for (Index token = tokens.begin; token < tokens.end(); ++token) {
      for (const CacheWrite& side : sides) {
        if (slots.data()[token] < 0 || always_fits(side)) continue;
        const TokenCheck<Target> own(side, token, slots.data()[token]);
        if (own.surely_fits()) continue;
        if (Status status = own.check_each(); !status.ok()) return {token, std::move(status)};
      }
    }
    return {std::ssize(slots), {}};
  };
  if (recording != nullptr) {
    return run_rows(context, arrays, std::ssize(slots), bytes, [check](auto target, Range tokens) {
      tilewright::detail::require_ok(check(target, tokens).second);
    });
  }

  std::mutex mutex;
  std::pair<Index, Status> first{std::ssize(slots), {}};
  TILEWRIGHT_TRY(
      for_each_share_on_target(context, std::ssize(slots), bytes, [&](auto target, Range tokens) {
        const std::pair<Index, Status> own = check(target, tokens);
        if (own.second.ok()) return;
        const std::lock_guard lock(mutex);
        if (own.first < first.first) first = own;
      }));
  return first.second;
}

}  // namespace tilewright::ops::detail
