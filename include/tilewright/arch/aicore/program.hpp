#pragma once

#include "tilewright/arch/aicore/core.hpp"
#include "tilewright/arch/aicore/engine.hpp"

namespace tilewright::aicore {

enum class Arithmetic : std::uint8_t { computed, skipped };

/// One kernel for a model of a chip: its arrays in GM, and the instructions of each core. It makes
/// no code for a device.
class Program {
 public:
  Program(const Chip& chip, Index cube_cores, Arithmetic arithmetic = Arithmetic::computed)
      : recorder_(chip, std::clamp<Index>(cube_cores, 1, chip.most_cores)),
        computes_(arithmetic == Arithmetic::computed) {
    for (const Status& status : {check_cores(chip, cube_cores), chip.calibration.check()}) {
      if (!status.ok()) recorder_.fail(status.message());
    }
    for (int core = 0; core < std::ssize(recorder_.listing().cores); ++core)
      cores_.emplace_back(recorder_, computes_ ? &effects_ : nullptr, core);
  }

  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  static Status check_cores(const Chip& chip, Index cube_cores) {
    if (cube_cores >= 1 && cube_cores <= chip.most_cores) return {};
    return invalid_value("cores is ", cube_cores, "; on ", chip.name, " it must be from 1 to ",
                         chip.most_cores);
  }

  const Chip& chip() const { return recorder_.listing().chip; }
  Index cube_cores() const { return recorder_.listing().groups(); }

  Core& cube(Index number) { return member(number, 0); }

  /// Vector core 0 or 1 of a cube core.
  Core& vector(Index cube, Index half) {
    if (half != 0 && half != 1)
      recorder_.fail("a cube core has the vector cores 0 and 1, and not ", half);
    return member(cube, half == 0 ? 1 : 2);
  }

  /// The caller's array, with its strides, as a part of GM. It is borrowed. Arrays that overlap are
  /// checked for races only if they are the same.
  GlobalArray global(std::string_view name, const AnyArray& array) {
    const ArrayLayout& layout = array.layout();
    for (auto [at, end] = borrowed_.equal_range(array.data()); at != end; ++at) {
      if (at->second.first.dtype == array.dtype() && is_same(at->second.batch, layout))
        return at->second;
    }
    const bool by_columns = layout.stride(0) != 1 && layout.stride(1) == 1;
    const GlobalArray added =
        add(name, static_cast<std::byte*>(const_cast<void*>(array.data())), array.dtype(),
            by_columns ? Format::col : Format::row,
            plain_layout(layout.matrix().mode<0>(), layout.matrix().mode<1>()), layout);
    if (array.data() != nullptr) borrowed_.emplace(array.data(), added);
    return added;
  }

  /// A new array in GM, of `shape`'s extents. Its rows or columns begin at multiples of `alignment`
  /// bytes.
  GlobalArray allocate(std::string_view name, DType dtype, Format format, const ArrayLayout& shape,
                       Index alignment = 1) {
    const Index step = ceil_div(alignment, element_bytes(dtype));
    const Index rows = format == Format::col ? round_up(shape.extent(1), step) : shape.extent(1);
    const Index columns = format == Format::row ? round_up(shape.extent(0), step) : shape.extent(0);
    ArrayLayout batch = shape;
    Index elements = bytes_of_tile(format, dtype, rows, columns) / element_bytes(dtype);
    for (int axis = 2; axis < shape.rank(); ++axis) {
      batch.set(axis, shape.extent(axis), elements);
      elements *= shape.extent(axis);
    }
    const auto bytes = static_cast<std::size_t>(computes_ ? elements * element_bytes(dtype) : 0);
    return add(name, owned_.emplace_back(bytes, std::byte{0xff}).data(), dtype, format,
               layout_of(format, dtype, rows, columns), batch);
  }

  /// A copy that the host makes before the launch, and so takes no time.
  GlobalArray convert(std::string_view name, const AnyArray& array, Format format) {
    const GlobalArray from = global(name, array);
    const GlobalArray to = allocate(name, array.dtype(), format, array.layout());
    for (Index i = 0; computes_ && i < array.layout().batch_count(); ++i)
      copy_tile(from.matrix(i), to.matrix(i));
    return to;
  }

  /// The first mistake so far.
  Status status() const {
    for (const Core& core : cores_) TILEWRIGHT_TRY(core.check_room());
    return recorder_.status();
  }

  /// Checks it, times it, and then does its arithmetic. On an error, nothing has been written.
  Result<Report> run() const {
    TILEWRIGHT_TRY(status());
    detail::Engine engine(recorder_.listing());
    Result<Report> report = engine.run();
    if (report.ok() && computes_) {
      for (const std::uint32_t operation : engine.order()) effects_[operation]();
    }
    return report;
  }

 private:
  static bool is_same(const ArrayLayout& x, const ArrayLayout& y) {
    for (int axis = 0; axis < max_rank; ++axis) {
      if (x.extent(axis) != y.extent(axis) || x.stride(axis) != y.stride(axis)) return false;
    }
    return true;
  }

  Core& member(Index cube, Index number) {
    if (cube >= 0 && cube < cube_cores())
      return detail::nth(cores_, cube * cores_in_a_group + number);
    recorder_.fail("there is no cube core ", cube, "; the program has ", cube_cores());
    return detail::nth(cores_, number);
  }

  GlobalArray add(std::string_view name, std::byte* storage, DType dtype, Format format,
                  const FractalLayout& layout, const ArrayLayout& shape) {
    auto& arrays = recorder_.listing().arrays;
    const Tile first{Memory::global,
                     static_cast<int>(arrays.size()),
                     0,
                     storage,
                     0,
                     dtype,
                     format,
                     layout,
                     {0, shape.extent(1)},
                     {0, shape.extent(0)}};
    arrays.push_back({std::string(name), {first, shape}});
    return arrays.back().array;
  }

  detail::Recorder recorder_;
  bool computes_;
  Core::Effects effects_;
  std::deque<Core> cores_;
  std::multimap<const void*, GlobalArray> borrowed_;
  std::deque<std::vector<std::byte>> owned_;
};

}  // namespace tilewright::aicore
