#pragma once

#include "tilewright/aicore/launch/vector_operations.hpp"
#include "tilewright/aicore/launch/weights.hpp"

namespace tilewright::aicore::detail {

/// The part of a chip's worker that turns a product into the cube's. The vector cores convert what
/// the cube cannot take: tiles, operands of two types, and quantised weights.
class CubeOperations : public VectorOperations {
 public:
  /// Sets `sums` to x × wᵀ for some of w's rows and columns, or adds that. x is of floats, of i8 or
  /// of FP8, and for MX it has `exponents`. x's own scales are left to the caller.
  void multiply_weights(const Handle& sums, const View<const void>& x, const Weights& w,
                        Range columns, Range depth, bool adds,
                        const std::optional<View<const void>>& exponents = std::nullopt) {
    if (!exponents) return multiply_weights(sums, factor_of(x), w, columns, depth, adds);
    require_formats(w);
    if (depth.size == 0) return clear_unless(adds, sums);
    const Range blocks{depth.begin / mx_block, depth.size / mx_block};
    product(sums,
            {operand_of(x, false), codes_of(w, columns, depth), operand_of(*exponents, false),
             external(w.exponents->transposed(), columns, blocks)},
            adds);
  }

 protected:
  CubeOperations(GlobalArrays& arrays, Index card, const Chip& chip)
      : VectorOperations(arrays, card), chip_(chip) {}

  /// An operand of a product. A tile has no type of its own, and takes the other operand's.
  struct Factor {
    Operand operand;
    std::optional<Handle> tile{};
    bool is_hidden_by_zeros = false;
  };

  Factor factor_of(const Handle& own) { return {read(own), own}; }

  template <class T>
  Factor factor_of(const View<T>& view) {
    return {operand_of(view, false)};
  }

  template <class X>
  Factor factor_of(const Transposed<X>& turned) {
    const Factor own = factor_of(turned.original);
    return {own.operand.transposed(), own.tile};
  }

  void multiply_factors(const Handle& sums, const Factor& a, const Factor& b, bool adds) {
    const Index depth = a.operand.width();
    if (sums.height() == 0 || sums.width() == 0) return;
    if (depth == 0) return clear_unless(adds, sums);
    const DType left = dtype_of(a.tile ? b : a);
    const DType right = dtype_of(b.tile ? a : b);
    const DType type =
        left == right && (is_element(left) || !(a.tile || b.tile)) ? left : DType::f32;
    const Operand x = for_cube(a, type);
    const Operand y = for_cube(b, type);
    if (dtype_of({x}) == type && dtype_of({y}) == type)
      return product(sums, {x, y}, adds, b.is_hidden_by_zeros);
    for (const Range step : steps({0, depth}, converted_depth)) {
      product(sums,
              {as_type(x.slice({0, x.height()}, step), type),
               as_type(y.slice(step, {0, y.width()}), type)},
              adds || step.begin > 0, b.is_hidden_by_zeros);
    }
  }

  void multiply_weights(const Handle& sums, const Factor& a, const Weights& w, Range columns,
                        Range depth, bool adds) {
    require_formats(w);
    if (sums.height() == 0 || sums.width() == 0) return;
    if (depth.size == 0) return clear_unless(adds, sums);
    if (!w.scales) return multiply_factors(sums, a, {codes_of(w, columns, depth)}, adds);

    // The scales of one group are applied to its sums. Those of many are applied to the weights, if
    // they become floats.
    const DType type = dtype_of(a);
    const Operand x = for_cube(a, type);
    const bool scales_weights = is_element(type) && (w.group < w.k || w.zero_points);
    const Index group = scales_weights ? std::max<Index>(w.k, 1) : w.group;
    for (const Range whole :
         steps({round_down(depth.begin, group), depth.end() - round_down(depth.begin, group)},
               group)) {
      const Range own = intersection(whole, depth);
      const Handle part = scales_weights ? sums : tile(sums.height(), sums.width());
      const bool is_ready = w.codes.dtype() == type || (is_small_float(type) && !w.has_nibbles());
      for (const Range step : steps(own, is_ready ? own.size : converted_depth)) {
        const Operand b =
            is_ready ? codes_of(w, columns, step) : decode(w, columns, step, type, scales_weights);
        product(part, {x.slice({0, x.height()}, {step.begin - depth.begin, step.size}), b},
                step.begin > own.begin || (scales_weights && adds));
      }
      if (scales_weights) continue;
      const Handle scales = load(view(*w.scales).rows({own.begin / group, 1}).columns(columns));
      std::exchange(adds, true) ? assign(sums, sums + part * scales) : assign(sums, part * scales);
    }
  }

  const Chip& chip_;

 private:
  /// The vector cores convert this much of K at a time.
  static constexpr Index converted_depth = 256;

  DType dtype_of(const Factor& own) const {
    return own.tile ? DType::f32 : flow_.value_of(own.operand).dtype;
  }

  void require_formats(const Weights& w) const {
    require(chip_.has_small_floats || !w.has_small_floats(), chip_.name,
            " has neither FP8 nor the MX formats; ascend-950 has both");
  }

  void clear_unless(bool adds, const Handle& sums) {
    if (!adds) assign(sums, 0);
  }

  Operand as_type(const Operand& own, DType type) {
    if (dtype_of({own}) == type) return own;
    const Operand copy = converted({own.value, own.rows, own.columns}, type);
    return own.is_transposed ? copy.transposed() : copy;
  }

  /// Copies a tile for the cube, unless it has not changed since its last copy.
  Operand for_cube(const Factor& own, DType type) {
    if (!own.tile) return own.operand;
    const auto [record, part] = locate(*own.tile);
    auto& copy = record->converted;
    if (!copy || !copy->first.is_same(part) || dtype_of({copy->second}) != type)
      copy = {part, converted(part, type)};
    return own.operand.is_transposed ? copy->second.transposed() : copy->second;
  }

  /// Returns some codes as the K×N operand that they are stored as.
  Operand codes_of(const Weights& w, Range columns, Range depth) {
    const Index packed = values_in(w.codes.dtype());
    const Range stored{depth.begin / packed, depth.size / packed};
    // A single row or column would not show that the array is transposed.
    if (arrays_.are_emitted()) return external(w.codes, columns, stored).transposed();
    return external(arrays_.place_as(w.codes.transposed(), w.format, card_), {&stored, 1}, columns);
  }

  /// Converts some weights to a K×N operand of `type`, less their zero points and perhaps `scaled`.
  Operand decode(const Weights& w, Range columns, Range depth, DType type, bool scaled) {
    const Index first = depth.begin / values_in(w.codes.dtype());
    const Operand codes = external(
        w.codes, columns, {first, ceil_div(depth.end(), values_in(w.codes.dtype())) - first});
    const Operand result = flow_.temporary(type, columns.size, depth.size);
    const bool has_more = scaled || w.zero_points;
    Operand values = has_more ? flow_.temporary(DType::f32, columns.size, depth.size) : result;
    values = w.has_nibbles() ? add_node(w.exponents ? &unpacking<true>() : &unpacking<false>(),
                                        values, {codes, number(f32(depth.begin % 2))})
                             : add_copy(values, codes);
    if (!has_more) return values.transposed();

    const Range groups{depth.begin / w.group,
                       ceil_div(depth.end(), w.group) - depth.begin / w.group};
    const auto by_groups = [&](const char* name, const AnyArray& terms, auto function) {
      const auto compute = [=, group = w.group, lead = depth.begin % w.group](Values own, Index) {
        for (Index row = 0; row < own[0].rows(); ++row) {
          for (Index k = 0; k < own[0].columns(); ++k)
            own[0](row, k) = function(own[1](row, k), own[2](row, (lead + k) / group));
        }
      };
      values = result_of(keep({name, {}, compute, true}), columns.size, depth.size,
                         {values, external(terms.transposed(), columns, groups)});
    };
    if (w.zero_points) by_groups("subtract zero points", *w.zero_points, std::minus<>());
    if (scaled) by_groups("scale groups", *w.scales, std::multiplies<>());
    return add_copy(result, values).transposed();
  }

  /// Its second operand says whether the first code is in a high half.
  template <bool IsFp4>
  static const VectorOperation& unpacking() {
    static const VectorOperation operation{
        "unpack", {2, 2}, [](Values own, Index /*first*/) {
          const auto lead = static_cast<Index>(own[2](0, 0));
          for (Index row = 0; row < own[0].rows(); ++row) {
            for (Index k = lead; k < lead + own[0].columns(); ++k) {
              const unsigned code = static_cast<unsigned>(own[1](row, k / 2)) >> k % 2 * 4 & 15;
              own[0](row, k - lead) = IsFp4 ? fp4_value(code) : f32(code) - 8;
            }
          }
        }};
    return operation;
  }

  /// Adds one product of operands that the cube can take.
  ///
  /// To add to a tile, the cube goes on from its last product if that made the tile. Otherwise a
  /// large tile is added to in GM, and a small one by the vector cores, which may keep it in UB.
  void product(const Handle& sums, std::initializer_list<Operand> factors, bool adds,
               bool skips_zeros = false) {
    const Located place = locate(sums);
    if (place.record == nullptr) return;
    const DType type = sum_type(dtype_of({*factors.begin()}));
    const int last = place.record->last_product;
    const bool has_type = dtype_of({place.operand}) == type;
    const bool follows =
        adds && last >= 0 && flow_.operands_of(nth(flow_.nodes, last))[0].is_same(place.operand);
    const bool is_large =
        sums.height() * sums.width() * bytes_of<f32> > chip_.capacity(Memory::ub) / 2;
    const bool is_direct =
        adds ? has_type && (follows || is_large) : type == DType::f32 || replaces_all(place);

    std::vector<Operand> operands{is_direct ? write(place, adds, type)
                                            : flow_.temporary(type, sums.height(), sums.width())};
    const Operand result = operands[0];
    operands[0].writes = true;
    operands.insert(operands.end(), factors);
    const int node = flow_.add({.kind = Node::Kind::product,
                                .adds = adds && is_direct,
                                .follows = follows && is_direct ? last : -1,
                                .skips_zeros = skips_zeros},
                               operands);
    const Operand& a = operands[1];
    operations_ += real(ceil_div(sums.height(), 128) * ceil_div(sums.width(), 256)) *
                   (3 + real(a.width() * element_bytes(dtype_of({a}))) / 36);
    if (is_direct) {
      place.record->last_product = node;
    } else if (adds) {
      const Operand before = read(sums);
      add_node(&operation_of(add), write(sums), {before, result});
    } else {
      add_copy(write(sums), result);
    }
  }
};

}  // namespace tilewright::aicore::detail
