#pragma once

#include "tilewright/aicore/arch/core.hpp"
#include "tilewright/aicore/arch/engine.hpp"
#include "tilewright/aicore/arch/fence_insertion.hpp"
#include "tilewright/aicore/arch/flag_insertion.hpp"
#include "tilewright/core/overlap.hpp"

namespace tilewright::aicore {

/// A program whose arithmetic is skipped is still checked and timed, but reads and writes no data.
enum class Arithmetic : std::uint8_t { computed, skipped };

/// One kernel for the model of a chip, which consists of its arrays in GM and each core's
/// instructions.
class Program {
 public:
  /// Each card has `cube_cores`. They are numbered on from one card to the next.
  Program(const Chip& chip, Index cube_cores, Arithmetic arithmetic = Arithmetic::computed,
          Index cards = 1)
      : recorder_(chip, cube_cores, arithmetic == Arithmetic::computed, cards) {
    for (int core = 0; core < std::ssize(recorder_.listing().cores); ++core)
      cores_.emplace_back(recorder_, core);
  }

  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  const Chip& chip() const { return recorder_.listing().chip; }
  Index cube_cores() const { return recorder_.listing().groups(); }

  Index card_of(Index cube) const { return cube / recorder_.listing().names.card_groups; }

  /// Also records the program into `transcript`, which is complete once it has run. Call this
  /// first.
  void transcribe(Transcript& transcript) { recorder_.transcribe(transcript); }

  /// Returns null unless there is one.
  Transcript* transcript() const { return recorder_.transcript(); }

  /// Returns false once an error has ended the recording.
  bool is_recording() const { return recorder_.status().ok(); }
  bool computes() const { return recorder_.listing().computes; }

  Core& cube(Index number) { return member(number, 0); }

  /// Returns vector core 0 or 1 of a cube core.
  Core& vector(Index cube, Index half) {
    if (half != 0 && half != 1)
      recorder_.fail("a cube core has the vector cores 0 and 1, and not ", half);
    return member(cube, half == 0 ? 1 : 2);
  }

  /// Makes the caller's Tensor or Array a part of GM, with the same strides. The memory is
  /// borrowed. Two different views of the same bytes are refused if either is written, so slice one
  /// view instead. The vector cores of other cards can copy from and to it, over their links.
  template <std::convertible_to<AnyArray> Source>
  GlobalArray global(std::string_view name, const Source& source, Index card = 0) {
    detail::RecordedArray& array = borrow(name, source, card);
    array.writable |= std::convertible_to<Source, AnyOutput>;
    return array.array;
  }

  /// As `global`, for memory that only the kernel uses.
  GlobalArray workspace(std::string_view name, const AnyOutput& array) {
    const GlobalArray own = global(name, array);
    record_of(own).is_workspace = true;
    return own;
  }

  /// Notes that an array is a view of `whole`. Emitted code has one pointer for all of those.
  void note_view(const GlobalArray& view, const AnyArray& whole, bool is_workspace) {
    record_of(view).whole = whole;
    record_of(view).is_workspace = is_workspace;
  }

  /// Makes a matrix of numbers that the host writes before the launch.
  GlobalArray constants(std::string_view name, std::vector<f32> numbers, Index columns,
                        Index card = 0) {
    const auto own = std::make_shared<std::vector<f32>>(std::move(numbers));
    const GlobalArray array =
        global(name,
               AnyArray(own->data(), DType::f32,
                        ArrayLayout(std::array{std::ssize(*own) / columns, columns})),
               card);
    record_of(array).constants = own;
    record_of(array).is_workspace = true;
    return array;
  }

  const std::string& array_name(const Tile& global) const {
    return detail::nth(recorder_.listing().arrays, global.owner).name;
  }

  /// Allocates an array in GM with `shape`'s extents. Its rows or columns begin at multiples of
  /// `alignment` bytes.
  GlobalArray allocate(std::string_view name, DType dtype, Format format, const ArrayLayout& shape,
                       Index alignment = 1, Index card = 0) {
    const Index step = ceil_div(alignment, element_bytes(dtype));
    const Index rows = format == Format::col ? round_up(shape.extent(1), step) : shape.extent(1);
    const Index columns = format == Format::row ? round_up(shape.extent(0), step) : shape.extent(0);
    ArrayLayout batch = shape;
    Index elements = bytes_of_tile(format, dtype, rows, columns) / element_bytes(dtype);
    for (int axis = 2; axis < shape.rank(); ++axis) {
      batch.set(axis, shape.extent(axis), elements);
      elements *= shape.extent(axis);
    }
    const auto bytes = static_cast<std::size_t>(computes() ? elements * element_bytes(dtype) : 0);
    detail::RecordedArray& array =
        add(name, owned_.emplace_back(bytes, std::byte{0xff}).data(), dtype, format,
            layout_of(format, dtype, rows, columns), batch, std::nullopt, card);
    array.is_workspace = true;
    return array.array;
  }

  /// Adds the flags that keep the operations of each group in the order in which they were
  /// recorded, wherever they touch the same memory. The program must have no flags of its own yet.
  void insert_flags(bool unit_flag = true) {
    for (int group = 0; group < cube_cores() && is_recording(); ++group) {
      if (transcript() != nullptr) {
        detail::FenceInserter(recorder_, group).run();
      } else {
        detail::FlagInserter(recorder_, group, unit_flag).run();
      }
    }
  }

  /// Copies an array into another format. The host does this before the launch, so it is not timed.
  GlobalArray convert(std::string_view name, const AnyArray& array, Format format, Index card = 0) {
    const GlobalArray from = global(name, array, card);
    const GlobalArray to = allocate(name, array.dtype(), format, array.layout(), 1, card);
    record_of(to).is_workspace = false;
    for (Index i = 0; computes() && i < array.layout().batch_count(); ++i)
      copy_tile(from.matrix(i), to.matrix(i));
    return to;
  }

  /// Returns the first error that has been recorded so far.
  Status status() const {
    for (const Core& core : cores_) TILEWRIGHT_TRY(core.check_room());
    return recorder_.status();
  }

  /// Returns whether the tiles fit in their scratchpads, and the instructions in the model's limit.
  bool fits() const {
    return !recorder_.is_full() &&
           std::ranges::all_of(cores_, [](const Core& core) { return core.check_room().ok(); });
  }

  /// Checks and times the program, and then does its arithmetic. If it fails, nothing has been
  /// written.
  Result<Report> run() const {
    TILEWRIGHT_TRY(status());
    TILEWRIGHT_TRY(check_views());
    if (Transcript* const own = transcript()) {
      own->flags = recorder_.listing().flags;
      own->arrays = recorder_.listing().arrays;
      if (!own->is_checked) return Report{};
    }
    detail::Engine engine(recorder_.listing());
    Result<Report> report = engine.run();
    if (report.ok() && transcript() != nullptr) transcript()->microseconds = report->microseconds;
    if (report.ok() && computes()) {
      for (const std::uint32_t operation : engine.order()) {
        tilewright::detail::check_interrupt();
        recorder_.listing().effects[operation]();
      }
    }
    return report;
  }

 private:
  static bool is_same_view(const AnyArray& x, const AnyArray& y) {
    for (int axis = 0; axis < max_rank; ++axis) {
      if (x.layout().extent(axis) != y.layout().extent(axis)) return false;
    }
    return tilewright::detail::same_elements(x, y);
  }

  detail::RecordedArray& record_of(const GlobalArray& array) {
    return detail::nth(recorder_.listing().arrays, array.first.owner);
  }

  Core& member(Index cube, Index number) {
    if (cube >= 0 && cube < cube_cores())
      return detail::nth(cores_, cube * detail::cores_in_a_group + number);
    recorder_.fail("there is no cube core ", cube, "; the program has ", cube_cores());
    return detail::nth(cores_, number);
  }

  /// Returns the record of a view, and creates it on the view's first use.
  detail::RecordedArray& borrow(std::string_view name, const AnyArray& array, Index card) {
    auto& arrays = recorder_.listing().arrays;
    const ArrayLayout& layout = array.layout();
    for (auto [at, end] = borrowed_.equal_range(array.data()); at != end; ++at) {
      detail::RecordedArray& own = arrays[at->second];
      if (own.card == card && is_same_view(*own.borrowed, array)) return own;
    }
    if (array.data() != nullptr) borrowed_.emplace(array.data(), arrays.size());
    // A kernel's pointer has one format, so a single column must not pass for a transposed array.
    const bool by_columns = layout.stride(0) != 1 && layout.stride(1) == 1 &&
                            (layout.extent(0) > 1 || transcript() == nullptr);
    return add(name, static_cast<std::byte*>(const_cast<void*>(array.data())), array.dtype(),
               by_columns ? Format::col : Format::row,
               detail::plain_layout(layout.matrix().mode<0>(), layout.matrix().mode<1>()), layout,
               array, card);
  }

  detail::RecordedArray& add(std::string_view name, std::byte* storage, DType dtype, Format format,
                             const FractalLayout& layout, const ArrayLayout& shape,
                             const std::optional<AnyArray>& borrowed, Index card) {
    if (card < 0 || card >= Links::most_cards) recorder_.fail("there is no card ", card);
    auto& arrays = recorder_.listing().arrays;
    const Tile first{{Memory::global,
                      static_cast<int>(arrays.size()),
                      0,
                      storage,
                      0,
                      dtype,
                      format,
                      layout,
                      {0, shape.extent(1)},
                      {0, shape.extent(0)}}};
    return arrays.emplace_back(detail::RecordedArray{
        std::string(name), {first, shape}, borrowed, !borrowed, false, static_cast<int>(card)});
  }

  /// Refuses overlapping views of written memory, because races are detected only within one array.
  Status check_views() const {
    std::vector<std::pair<Range, const detail::RecordedArray*>> spans;
    for (const auto& [data, number] : borrowed_) {
      const detail::RecordedArray& array = recorder_.listing().arrays[number];
      spans.emplace_back(tilewright::detail::address_span(*array.borrowed), &array);
    }
    std::ranges::sort(spans, {}, [](const auto& span) { return span.first.begin; });
    for (auto one = spans.begin(); one != spans.end(); ++one) {
      for (auto next = one + 1; next != spans.end() && next->first.begin < one->first.end();
           ++next) {
        const auto* const written = one->second->written ? one->second : next->second;
        const auto* const other = written == one->second ? next->second : one->second;
        if (!written->written ||
            !tilewright::detail::may_overlap(*written->borrowed, *other->borrowed))
          continue;
        return invalid_value(written->name, " is written, and overlaps ", other->name,
                             "; they must be slices of one array in GM");
      }
    }
    return {};
  }

  detail::Recorder recorder_;
  std::deque<Core> cores_;
  std::multimap<const void*, std::size_t> borrowed_;
  std::deque<std::vector<std::byte>> owned_;
};

}  // namespace tilewright::aicore
