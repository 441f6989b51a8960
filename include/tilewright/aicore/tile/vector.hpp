#pragma once

#include "tilewright/aicore/tile/multiply.hpp"
#include "tilewright/tile/lanes.hpp"

// These functions do a vector core's arithmetic on tiles in UB. To cast, use `copy`.

namespace tilewright::aicore {
namespace detail {

/// Returns the cycles of one pass over a tile. A single column is packed, as a row is.
inline double pass_cycles(const Core& core, const Tile& tile) {
  const Index lines = tile.columns() == 1 ? 1 : tile.rows();
  const Index length = tile.columns() == 1 ? tile.rows() : tile.columns();
  return real(lines * round_up(length * element_bytes(tile.dtype), line_bytes)) /
         core.chip().vector_width;
}

/// Returns the cycles of `passes` instructions on tiles of one shape. The widest type sets the
/// pace. The engine adds the start of the first.
inline double vector_cycles(const Core& core, std::initializer_list<const Tile*> tiles,
                            Index passes) {
  double pass = 0;
  for (const Tile* tile : tiles) pass = std::max(pass, pass_cycles(core, *tile));
  return real(passes) * pass +
         real(std::max<Index>(passes - 1, 0)) * core.chip().vector_start_cycles;
}

inline bool check_ub_operands(Core& core, std::string_view operation, const Tile& x,
                              const Tile& y) {
  if (x.memory == Memory::ub && y.memory == Memory::ub)
    return check_same_shape(core, operation, x, y);
  core.fail(operation, " has tiles in ", name_of(x.memory), " and ", name_of(y.memory),
            "; they must be in UB");
  return false;
}

}  // namespace detail

/// Computes total += more. The sum of integers is exact if `total` is i32.
inline void add_to(Core& core, const Tile& more, const Tile& total) {
  if (!detail::check_ub_operands(core, "add", more, total)) return;
  core.issue({"add",
              Pipe::vector,
              detail::vector_cycles(core, {&more, &total}, 1),
              {&more, &total},
              {&total},
              false,
              1,
              &detail::no_modifiers},
             [more, total] {
               const auto add_as = [&]<class T>(T (*sum)(T, T)) {
                 std::vector<T> values = read_tile<T>(total);
                 std::ranges::transform(values, read_tile<T>(more), values.begin(), sum);
                 write_tile(values, total);
               };
               if (total.dtype == DType::i32 && !is_element(more.dtype))
                 return add_as(&detail::wrapping_sum);
               add_as(+[](f32 x, f32 y) { return x + y; });
             });
}

/// Computes out = function(x, y) in f32. The function must be generic, as for `tw::map`, and is
/// timed as `passes` instructions.
template <class Function>
void transform(Core& core, const Tile& x, const Tile& y, const Tile& out, const Function& function,
               Index passes = 1) {
  if (!detail::check_ub_operands(core, "transform", x, out) ||
      !detail::check_ub_operands(core, "transform", y, out))
    return;
  core.issue({"transform",
              Pipe::vector,
              detail::vector_cycles(core, {&x, &y, &out}, passes),
              {&x, &y},
              {&out}},
             [x, y, out, function] {
               std::vector<f32> left = read_tile<f32>(x);
               const std::vector<f32> right = read_tile<f32>(y);
               const auto first = row_major(left.data(), 1, std::ssize(left));
               const auto second = row_major(right.data(), 1, std::ssize(right));
               tile::generate<arch::Portable>(first, [&](const auto& lanes) {
                 return function(lanes.read(first), lanes.read(second));
               });
               write_tile(left, out);
             });
}

/// Computes out = function(x) in the same way.
template <class Function>
void transform(Core& core, const Tile& x, const Tile& out, const Function& function,
               Index passes = 1) {
  transform(
      core, x, x, out,
      [function](const auto& value, const auto& /*same*/) { return function(value); }, passes);
}

}  // namespace tilewright::aicore
