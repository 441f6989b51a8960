#pragma once

#include "tilewright/aicore/tile/multiply.hpp"
#include "tilewright/tile/lanes.hpp"

// The vector core's arithmetic, on tiles in UB. A cast is a `copy`.

namespace tilewright::aicore {
namespace detail {

/// Of a function that takes so many passes over tiles of one shape, at the pace of the widest type.
inline double vector_cycles(const Core& core, std::initializer_list<const Tile*> tiles,
                            Index passes) {
  Index bytes = 0;
  for (const Tile* tile : tiles)
    bytes = std::max(
        bytes, tile->rows() * round_up(tile->columns() * element_bytes(tile->dtype), line_bytes));
  return real(passes) * real(bytes) / core.chip().vector_width;
}

inline bool are_alike_in_ub(Core& core, std::string_view operation, const Tile& x, const Tile& y) {
  if (x.memory == Memory::ub && y.memory == Memory::ub)
    return have_one_shape(core, operation, x, y);
  core.fail(operation, " has tiles in ", name_of(x.memory), " and ", name_of(y.memory),
            "; they must be in UB");
  return false;
}

}  // namespace detail

/// total += more. With a total of i32, it is exact.
inline void add_to(Core& core, const Tile& more, const Tile& total) {
  if (!detail::are_alike_in_ub(core, "add", more, total)) return;
  core.issue({"add",
              Pipe::vector,
              detail::vector_cycles(core, {&more, &total}, 1),
              {&more, &total},
              {&total}},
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

/// out = function(x, y), in f32. The function is generic, as for `tw::map`, and is timed as
/// `passes` instructions.
template <class Function>
void transform(Core& core, const Tile& x, const Tile& y, const Tile& out, const Function& function,
               Index passes = 1) {
  if (!detail::are_alike_in_ub(core, "transform", x, out) ||
      !detail::are_alike_in_ub(core, "transform", y, out))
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

/// out = function(x).
template <class Function>
void transform(Core& core, const Tile& x, const Tile& out, const Function& function,
               Index passes = 1) {
  transform(
      core, x, x, out,
      [function](const auto& value, const auto& /*same*/) { return function(value); }, passes);
}

}  // namespace tilewright::aicore
