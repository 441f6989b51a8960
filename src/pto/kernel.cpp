#include "examples.hpp"
#include "printer.hpp"
#include "translator.hpp"

namespace tilewright::aicore {

struct DeviceKernel::Parts {
  std::string name;
  std::optional<GemmShape> tile;
  Record record;
  Options on_chip;

  detail::Bin bin{};
  pto::Conventions conventions{};
  pto::Vocabulary vocabulary{};
  std::array<pto::Outline, pto::sides.size()> outlines{};
  std::array<pto::Variables, pto::sides.size()> variables{};
  std::string text{};

  Transcript transcript_of(const Sizes& sizes, bool is_checked = false,
                           detail::Bin* learner = nullptr) const {
    Transcript transcript{is_checked, &bin, learner};
    Options own = on_chip;
    own.arithmetic = Arithmetic::skipped;
    own.report = nullptr;
    own.transcript = &transcript;
    Recording recording(sizes, tile, own);
    const Status status = record(recording);
    if (!is_checked && is_tile_program() && tile &&
        status.message().starts_with("the tiles overflow"))
      pto::refuse(status.message(), ". That is for the example ", detail::shape_text(sizes.shape),
                  "; for smaller ones, give a list of Sizes");
    tilewright::detail::require_ok(status);
    if (transcript.cores.empty())
      pto::refuse(
          "nothing was recorded; a Gemm or a tile program must be run on a chip, with the "
          "Recording's options");
    return transcript;
  }

  bool uses_ffts() const { return conventions.is_a2() && !conventions.crossing_flags.empty(); }

  bool is_tile_program() const { return !bin.extents.empty(); }

  /// An operand of one row or column could pass for either plain format, so they are fixed first.
  void fix_formats(const Sizes& sizes) {
    conventions.add(transcript_of(sizes));
    for (const auto& own : conventions.pointers.all()) {
      if (own.name == "a") on_chip.layout_a = own.format;
      if (own.name == "b") on_chip.layout_b = own.format;
    }
  }

  /// Each example is recorded anew for each step, because all the transcripts together would take
  /// much memory.
  void learn(std::span<const Sizes> examples) {
    for (const Sizes& sizes : examples) {
      transcript_of(sizes, false, &bin);
      if (!is_tile_program()) break;
    }
    if (!is_tile_program()) fix_formats(tile ? Sizes{*tile} : examples.front());
    std::set<std::string> titles;
    for (const Sizes& sizes : examples) {
      Transcript transcript = transcript_of(sizes);
      conventions.add(transcript);
      titles.merge(transcript.texts);
    }
    conventions.pointers.require_all_used();
    std::array<std::vector<pto::Code>, pto::sides.size()> cores;
    for (Index number = 0; number < std::ssize(examples); ++number) {
      const Transcript transcript = transcript_of(pto::nth(examples, number));
      const pto::Pointers::Placed placed(conventions.pointers, transcript);
      for (const pto::Side side : pto::sides) {
        for (pto::Code& code : pto::translate(transcript, side, conventions, placed, vocabulary))
          cores[side].emplace_back(std::move(code)).example = number;
      }
    }
    for (const pto::Side side : pto::sides) {
      outlines[side] = pto::Outline(cores[side], vocabulary);
      variables[side] = pto::Variables(outlines[side], outlines[side].follow(cores[side]).value());
    }
    bin.titles = std::move(titles);
  }

  Result<DeviceKernel> emit(std::span<const Sizes> examples) && {
    if (pto::identifier(name) != name)
      return invalid_value(
          "the kernel's name is '", name,
          "'; it must be of small letters, digits and _, and not begin with a digit");
    if (examples.empty()) return invalid_value("there are no examples; there must be at least one");
    for (const Sizes& sizes : examples) TILEWRIGHT_TRY(check(sizes));
    return tilewright::detail::catching_refusal([&]() -> Result<DeviceKernel> {
      learn(examples);
      text = print();
      return DeviceKernel(std::make_shared<Parts>(std::move(*this)));
    });
  }

  static Status check(const Sizes& sizes) {
    const auto [m, n, k] = sizes.shape;
    if (std::min({m, n, k, sizes.batches}) >= 1) return {};
    return invalid_value("the shape is ", m, "x", n, "x", k, " with ", sizes.batches,
                         " batch(es); for a device, all must be at least 1");
  }

  std::string print() const {
    using pto::joined;
    std::string parameters;
    for (const auto& own : conventions.pointers.all())
      parameters += joined("\n      %", own.name, ": !pto.ptr<", pto::type_name(own.dtype), ">,",
                           own.is_workspace ? "  // In the workspace." : "");
    std::vector<std::string> names;
    for (const auto& own : conventions.pointers.all()) names.push_back(own.name);
    std::string body = uses_ffts() ? "    pto.set_ffts %ffts : !pto.ptr<i64>\n" : "";
    for (const pto::Side side : pto::sides) {
      if (outlines[side].size() > 1)
        body += pto::print_side(side, outlines[side], variables[side], vocabulary, names);
    }
    return joined("// Written by Tilewright, for ", conventions.chip.name,
                  ". It has never run on a device.\n", "// ptoas ", name,
                  ".pto --pto-arch=", conventions.is_a2() ? "a3" : "a5", " --pto-level=level3 -o ",
                  name, ".cpp\n\n", vocabulary.definitions(), "\nmodule {\n  func.func @", name,
                  "(", parameters, "\n      %tiling: !pto.ptr<index>",
                  uses_ffts() ? ",\n      %ffts: !pto.ptr<i64>" : "",
                  ") attributes {pto.entry} {\n", body, "    return\n  }\n}\n");
  }
};

Result<DeviceKernel> DeviceKernel::emit(std::string_view name, GemmShape tile, Record record,
                                        const Options& on_chip, std::span<const Sizes> also) {
  if (std::min({tile.m, tile.n, tile.k}) < 1 || std::max({tile.m, tile.n, tile.k}) > 1 << 16)
    return invalid_value("the tile is ", detail::shape_text(tile),
                         "; its sizes must be from 1 to 65536");
  if (on_chip.resident_depth.value_or(1) < 1)
    return invalid_value("resident_depth must be at least 1");
  std::vector<Sizes> examples = pto::example_sizes(tile, on_chip.resident_depth);
  examples.insert(examples.end(), also.begin(), also.end());
  return Parts{std::string(name), tile, std::move(record), on_chip}.emit(examples);
}

Result<DeviceKernel> DeviceKernel::emit(std::string_view name, std::span<const Sizes> examples,
                                        Record record, const Options& on_chip) {
  return Parts{std::string(name), std::nullopt, std::move(record), on_chip}.emit(examples);
}

const std::string& DeviceKernel::name() const { return parts_->name; }

const std::string& DeviceKernel::text() const { return parts_->text; }

std::uint64_t DeviceKernel::fingerprint() const { return std::hash<std::string>()(text()); }

std::string DeviceKernel::launcher() const {
  using pto::joined;
  const std::map<DType, const char*> types{{DType::f16, "half"},   {DType::bf16, "bfloat16_t"},
                                           {DType::f32, "float"},  {DType::i8, "int8_t"},
                                           {DType::u8, "uint8_t"}, {DType::i32, "int32_t"}};
  std::string arguments;
  for (int number = 0; const auto& own : parts_->conventions.pointers.all())
    arguments += joined("      (", types.at(own.dtype), "*)arrays[", number++, "],  // ", own.name,
                        ": ", name_of(own.dtype), " as ", name_of(own.format), "\n");
  const bool ffts = parts_->uses_ffts();
  return joined(
      "// Written by Tilewright. CANN's compiler builds this, once ptoas has made the file that it "
      "includes.\n\n",
      "#include \"", parts_->name, ".cpp\"\n", ffts ? "#include \"runtime/rt.h\"\n" : "",
      "\nextern \"C\" void launch_", parts_->name,
      "(uint32_t cores, void* stream, void* const* arrays, void* tiling) {\n",
      ffts ? "  uint64_t ffts = 0;  // The unit that passes flags between cores.\n  uint32_t "
             "ffts_bytes = 0;\n  rtGetC2cCtrlAddr(&ffts, &ffts_bytes);\n"
           : "",
      "  ", parts_->name, "<<<cores, nullptr, stream>>>(\n", arguments, "      (int64_t*)tiling",
      ffts ? ", (int64_t*)ffts" : "", ");\n}\n");
}

Result<DeviceLaunch> DeviceKernel::tiling(const Sizes& sizes) const {
  return tilewright::detail::catching_refusal([&]() -> Result<DeviceLaunch> {
    TILEWRIGHT_TRY(Parts::check(sizes));
    const Transcript transcript = parts_->transcript_of(sizes, true);
    const auto has_batches = [&](const auto& own) {
      return own.array.batch.batch_count() == sizes.batches;
    };
    if (!parts_->is_tile_program() && std::ranges::none_of(transcript.arrays, has_batches))
      return invalid_value("batches is ", sizes.batches,
                           ", and the kernel's product has no such batch");
    const pto::Pointers::Placed placed(parts_->conventions.pointers, transcript);
    DeviceLaunch launch{std::ssize(transcript.cores) / detail::cores_in_a_group,
                        std::vector<Index>(pto::sides.size())};
    for (const auto& [name, number] : pto::numbers_in_data)
      launch.tiling.push_back(std::bit_cast<i32>(number));
    placed.describe(launch);
    launch.microseconds = transcript.microseconds;
    pto::Vocabulary vocabulary = parts_->vocabulary;
    for (const pto::Side side : pto::sides) {
      const pto::Outline& outline = parts_->outlines[side];
      auto runs =
          outline.follow(pto::translate(transcript, side, parts_->conventions, placed, vocabulary));
      const auto start =
          runs ? parts_->variables[side].encode(outline, std::move(*runs), launch.tiling)
               : std::nullopt;
      if (!start)
        return invalid_value(
            "this shape needs a larger buffer or another path than any of the kernel's examples; "
            "emit one for this shape, or add it to those");
      launch.tiling[side] = *start;
    }
    return launch;
  });
}

}  // namespace tilewright::aicore
