#pragma once

#include "pto_vector.hpp"
#include "tilewright/aicore/block/ring.hpp"
#include "tilewright/aicore/tile/write_out.hpp"
#include "tilewright/ops/aicore_emit.hpp"

namespace tilewright::test {

/// Runs the text of a kernel on every core, and records its instructions as a Program for the
/// model to check and compute. It shares no code with the emitter, and keeps to the device's rules
/// where those are stricter than the model's.
class PtoInterpreter {
  using Core = aicore::Core;
  using Format = aicore::Format;
  using Memory = aicore::Memory;
  using Pipe = aicore::Pipe;
  using Tile = aicore::Tile;

 public:
  /// `arrays` are the caller's, in the kernel's order.
  static Status run(const std::string& text, const aicore::DeviceLaunch& launch,
                    std::span<const std::span<std::byte>> arrays) {
    try {
      return PtoInterpreter(text, launch, arrays).run_cores();
    } catch (const std::exception& error) {
      return invalid_value(error.what());
    }
  }

 private:
  PtoInterpreter(const std::string& text, const aicore::DeviceLaunch& launch,
                 std::span<const std::span<std::byte>> arrays)
      : launch_(launch),
        is_a2_(text.find("--pto-arch=a3") != std::string::npos),
        program_(aicore::chips.at(is_a2_ ? 0 : 1), launch.cores),
        workspace_(static_cast<std::size_t>(launch.workspace_bytes), std::byte{0xff}) {
    std::istringstream in(text);
    lines_ = read_pto(in);
    for (const PtoLine& line : lines_) types_[line.result] = &line;
    for (std::size_t i = 0; const aicore::DeviceArray& own : launch.arrays) {
      pointers_["%" + own.name] =
          own.workspace_offset ? std::span(workspace_)
                                     .subspan(static_cast<std::size_t>(*own.workspace_offset),
                                              static_cast<std::size_t>(own.bytes))
                               : arrays[i++];
      std::ranges::copy(std::as_bytes(std::span(own.contents)), pointers_["%" + own.name].begin());
    }
  }

  Status run_cores() {
    for (group_ = 0; group_ < launch_.cores; ++group_) {
      for (member_ = -1; member_ < 2; ++member_) {
        core_ = member_ < 0 ? &program_.cube(group_) : &program_.vector(group_, member_);
        numbers_ = {{"%tiling", 0}};
        execute(lines_);
        for (auto& [address, sums] : std::exchange(unit_flags_, {})) reclaim(sums);
      }
    }
    for (const auto& record : later_) record();
    return program_.run().status();
  }

  static void require(bool holds, const PtoLine& line, const char* what) {
    if (!holds) throw std::runtime_error(what + (" in" + line.text));
  }

  Index number(const PtoLine& line, std::size_t i) const { return numbers_.at(line.values.at(i)); }

  void execute(const std::vector<PtoLine>& lines) {
    for (const PtoLine& line : lines) {
      const std::string& name = line.operation;
      if (name == "scf.for") {
        for (Index i = number(line, 1); i < number(line, 2); i += number(line, 3)) {
          numbers_[line.values[0]] = i;
          execute(line.region);
        }
      } else if (line.text.ends_with('{')) {
        const bool is_others = name == (member_ < 0 ? "pto.section.vector" : "pto.section.cube");
        if (name == "scf.if" ? number(line, 0) != 0 : !is_others) execute(line.region);
      } else if (line.result.empty()) {
        if (name != "func.func" && name != "return" && name != "pto.set_ffts") issue(line);
      } else if (!name.starts_with('!')) {  // That would be a type or a parameter.
        define(line);
      }
    }
  }

  void define(const PtoLine& line) {
    const std::string& name = line.operation;
    if (name == "pto.alloc_tile") {
      operands_[line.result] = {allocate(line)};
    } else if (name == "pto.make_tensor_view") {
      operands_[line.result] = {view(line)};
    } else if (name == "pto.partition_view") {
      const auto range = [&](std::size_t axis, Index unit) {
        return Range{number(line, axis) * unit, number(line, axis + line.values.size() / 2) * unit};
      };
      const Tile& whole = operands_.at(line.values[0]).tile;
      operands_[line.result] = {whole.format == Format::zN ? whole.slice(range(3, number(line, 9)),
                                                                         range(2, number(line, 10)))
                                                           : whole.slice(range(1, 1), range(2, 1))};
    } else if (name == "arith.constant" && line.has("f32")) {
      operands_[line.result] = {{}, std::strtof(line.words[0].c_str(), nullptr)};
    } else if (name == "arith.bitcast") {
      operands_[line.result] = {{}, std::bit_cast<f32>(static_cast<i32>(number(line, 0)))};
    } else {
      numbers_[line.result] = scalar(line);
    }
  }

  Index scalar(const PtoLine& line) const {
    const std::string& name = line.operation;
    if (name == "arith.constant") return std::stoll(line.words[0]);
    if (name == "pto.get_block_idx") return group_;
    if (name == "pto.get_subblock_idx") return member_;
    const Index x = number(line, 0);
    if (name == "arith.index_cast") return x;
    const Index y = number(line, 1);
    if (name == "arith.addi" || name == "pto.addptr") return x + y;
    if (name == "pto.load") return launch_.tiling.at(static_cast<std::size_t>(x + y));
    if (name == "arith.subi") return x - y;
    if (name == "arith.muli") return x * y;
    if (name == "arith.remsi") return x % y;
    if (name == "arith.minsi") return std::min(x, y);
    if (name == "arith.andi") return x & y;
    if (name == "arith.select") return x != 0 ? y : number(line, 2);
    require(name == "arith.cmpi", line, "an unknown operation");
    return std::map<std::string, Index>{
        {"eq", x == y}, {"ne", x != y}, {"slt", x < y}, {"sge", x >= y}}
        .at(line.words[0]);
  }

  /// Parses the end of a word such as 16x32xf16.
  static DType dtype_of(const std::string& word) {
    static const std::map<std::string, DType> types{
        {"f16", DType::f16}, {"bf16", DType::bf16}, {"f32", DType::f32}, {"i8", DType::i8},
        {"ui8", DType::u8},  {"i32", DType::i32},   {"ui32", DType::i32}};
    return types.at(word.substr(word.rfind('x') + 1));
  }

  const Tile& pool(Core& core, Memory memory) {
    const auto [found, is_new] = pools_.try_emplace({&core, memory});
    if (is_new) found->second = aicore::detail::whole_scratchpad(core, memory);
    return found->second;
  }

  Tile allocate(const PtoLine& line) {
    static const std::map<std::string, Memory> memories{
        {"mat", Memory::l1},  {"left", Memory::l0a},  {"right", Memory::l0b},
        {"acc", Memory::l0c}, {"bias", Memory::bias}, {"vec", Memory::ub}};
    const PtoLine& type = *types_.at(line.words.back());
    const Memory memory = memories.at(type.words[0]);
    const std::string& shape = type.words[1];
    const GemmShape largest{std::stoll(shape), std::stoll(shape.substr(shape.find('x') + 1))};
    const GemmShape valid{number(line, 1), number(line, 2)};
    require(valid.m >= 1 && valid.n >= 1 && valid.m <= largest.m && valid.n <= largest.n, line,
            "a valid part that does not fit");
    require(number(line, 0) % aicore::line_bytes == 0, line, "an address that is not aligned");

    Tile tile =
        pool(memory == Memory::ub && member_ < 0 ? program_.vector(group_, 0) : *core_, memory);
    tile.address = number(line, 0);
    tile.dtype = dtype_of(shape);
    const bool by_columns = type.has("blayout");
    tile.format = !type.has("slayout")                   ? (by_columns ? Format::col : Format::row)
                  : type.after("slayout") == "col_major" ? Format::nZ
                  : by_columns                           ? Format::zN
                                                         : Format::zZ;
    const GemmShape stored = type.has("compact") ? valid : largest;
    tile.layout = layout_of(tile.format, tile.dtype, stored.m, stored.n);
    tile.box_rows = {0, valid.m};
    tile.box_columns = {0, valid.n};
    tile.reshaped = true;
    return tile;
  }

  Tile view(const PtoLine& line) {
    const std::string& name = line.values[0];
    const std::span<std::byte> bytes = pointers_.at(name);
    const DType dtype = dtype_of(line.words.back());
    if (!line.has("nz")) {
      require(number(line, 1) * number(line, 2) * element_bytes(dtype) <= std::ssize(bytes), line,
              "a view beyond its array");
      const ArrayLayout layout(std::array{number(line, 1), number(line, 2)},
                               std::array{number(line, 3), number(line, 4)});
      if (!views_.contains(name))
        views_[name] = program_.global(name, AnyOutput(bytes.data(), dtype, layout)).first;
    } else if (!views_.contains(name)) {
      const ArrayLayout layout(
          std::array{number(line, 3) * number(line, 4), number(line, 2) * number(line, 5)});
      views_[name] = program_.allocate(name, dtype, Format::zN, layout).first;
      require(views_[name].bytes() == std::ssize(bytes) &&
                  number(line, 7) == layout.extent(1) * number(line, 5),
              line, "a view unlike its array");
      std::ranges::copy(bytes, views_[name].storage);
    }
    return views_[name];
  }

  static Pipe pipe_of(const std::string& word) {
    for (const Pipe pipe : aicore::all_pipes) {
      if (word == "PIPE_" + std::string(name_of(pipe))) return pipe;
    }
    throw std::runtime_error("there is no " + word);
  }

  /// Instructions are recorded at the end, when the pipes at both ends of every flag are known.
  void later(std::function<void(Core&)> record) {
    later_.emplace_back([core = core_, record = std::move(record)] { record(*core); });
  }

  void issue(const PtoLine& line) {
    const std::string& name = line.operation;
    if (name == "pto.barrier") {
      awaits_barrier_ &= !line.has("PIPE_V");
    } else if (name == "pto.syncall") {
      later([](Core& core) { core.barrier(); });
    } else if (name.ends_with("_flag_dyn")) {
      later([sets = name == "pto.set_flag_dyn", from = pipe_of(line.words[0]),
             to = pipe_of(line.words[1]), id = static_cast<int>(number(line, 0))](Core& core) {
        sets ? core.set(from, to, id) : core.wait(from, to, id);
      });
    } else if (name.starts_with("pto.t")) {
      issue_on_tiles(line);
    } else {
      require(is_a2_ ? name.starts_with("pto.sync.") : name.ends_with("_intra_block"), line,
              "an unknown operation");
      issue_crossing_flag(name.find("set") != std::string::npos, pipe_of(line.words[0]),
                          line.values.empty() ? std::stoll(line.words[1]) : number(line, 0));
    }
  }

  /// On an A2 a cube core's flag is for both vector cores, and any wait stops the scalar pipe.
  void issue_crossing_flag(bool sets, Pipe pipe, Index number) {
    const Index id = number % 16;
    if (is_a2_ && !sets) pipe = Pipe::scalar;
    ends_[{id, sets}] = pipe;
    for (Index half = 0; half < 2; ++half) {
      if (member_ >= 0 ? half != member_ : !is_a2_ && half != number / 16) continue;
      later([=, this,
             other = member_ >= 0 ? &program_.cube(group_)
                                  : &program_.vector(group_, half)](Core& core) {
        const aicore::Port far = other->port(ends_[{id, !sets}]);
        sets ? core.set(pipe, far, static_cast<int>(id % 8))
             : core.wait(far, pipe, static_cast<int>(id % 8));
      });
    }
  }

  /// The unit flag of some sums in L0C.
  struct UnitFlag {
    int id;
    bool is_being_read = false;
  };

  UnitFlag& unit_flag_of(const Tile& sums) {
    return unit_flags_.try_emplace(sums.address, UnitFlag{static_cast<int>(unit_flags_.size())})
        .first->second;
  }

  void reclaim(UnitFlag& flag) {
    if (std::exchange(flag.is_being_read, false))
      later([id = flag.id](Core& core) { core.unit_wait(Pipe::fix, Pipe::cube, id); });
  }

  void issue_on_tiles(const PtoLine& line) {
    const std::string& name = line.operation;
    const auto tile = [&](std::size_t i) { return operands_.at(line.values.at(i)).tile; };
    const Tile to = tile(line.values.size() - 1);
    if (name.starts_with("pto.tmatmul")) {
      const std::size_t a = name.ends_with(".acc") ? 1 : 0;
      if (line.has("accPhase")) reclaim(unit_flag_of(to));
      later([left = tile(a), right = tile(a + 1), to,
             options = aicore::MultiplyOptions{a > 0, name.ends_with(".bias")
                                                          ? std::optional(tile(2))
                                                          : std::nullopt}](Core& core) {
        aicore::multiply(core, left, right, to, options);
      });
      if (line.has("final"))
        later([id = unit_flag_of(to).id](Core& core) { core.set(Pipe::cube, Pipe::fix, id); });
    } else if (tile(0).memory == Memory::l0c) {
      issue_write_out(line, tile(0), to);
    } else if (name == "pto.tload" || name == "pto.tstore" || member_ < 0) {
      Tile from = tile(0);
      if (name == "pto.textract")
        from = from.slice({number(line, 1), to.rows()}, {number(line, 2), to.columns()});
      later([from, to, adds = line.has("atomic_add")](Core& core) {
        (adds ? aicore::add_out : aicore::copy)(core, from, to);
      });
    } else {
      require(!std::exchange(awaits_barrier_, is_a2_), line,
              "no barrier after the last vector instruction");
      std::vector<PtoOperand> inputs;
      for (std::size_t i = 0; i + 1 < line.values.size(); ++i)
        inputs.push_back(operands_.at(line.values[i]));
      later([&line, inputs, to](Core& core) {
        (is_pto_reduction(line) ? issue_pto_reduction : issue_pto_vector)(core, line, inputs, to);
      });
    }
  }

  void issue_write_out(const PtoLine& line, const Tile& sums, const Tile& to) {
    const int id = line.has("final") ? unit_flag_of(sums).id : -1;
    if (id >= 0) later([id](Core& core) { core.unit_wait(Pipe::cube, Pipe::fix, id); });
    if (line.has("dual_mode_split_m")) {
      std::array halves{to, to};
      const Tile& second = pool(program_.vector(group_, 1), Memory::ub);
      std::tie(halves[1].owner, halves[1].storage) = std::tie(second.owner, second.storage);
      later([=](Core& core) { write_out(core, sums, halves); });
    } else {
      const f32 scale =
          line.values.size() > 2 ? std::bit_cast<f32>(static_cast<unsigned>(number(line, 1))) : 1;
      later([=, &line](Core& core) {
        write_out(core, sums, to, {scale, {}, line.has("normal_relu"), line.has("atomic_add")});
      });
    }
    if (id < 0) return;
    later([id](Core& core) { core.set(Pipe::fix, Pipe::cube, id); });
    unit_flag_of(sums).is_being_read = true;
  }

  const aicore::DeviceLaunch& launch_;
  bool is_a2_;
  aicore::Program program_;
  std::vector<std::byte> workspace_;
  std::vector<PtoLine> lines_;
  std::map<std::string, const PtoLine*> types_;
  std::map<std::string, std::span<std::byte>> pointers_;
  std::map<std::string, Tile> views_;
  std::map<std::pair<Core*, Memory>, Tile> pools_;
  std::map<std::pair<Index, bool>, Pipe>
      ends_;  // Of the flags between cores, by id and by whether it sets.
  std::vector<std::function<void()>> later_;

  // Of the core in hand. The cube core is member -1.
  Index group_ = 0;
  Index member_ = 0;
  Core* core_ = nullptr;
  std::unordered_map<std::string, Index> numbers_;
  std::unordered_map<std::string, PtoOperand> operands_;
  std::map<Index, UnitFlag> unit_flags_;  // By their addresses.
  bool awaits_barrier_ = false;
};

}  // namespace tilewright::test
