#include "translator.hpp"

#include <set>

#include "tilewright/aicore/arch/core.hpp"

namespace tilewright::aicore::pto {
namespace {

using detail::Flag;
using detail::Instruction;
using Entry = Transcript::Entry;

std::tuple<bool, Pipe, Pipe, int> crossing_key(const Flag& flag) {
  return {flag.from.member() == 0, flag.from.pipe, flag.to.pipe, flag.id};
}

std::string pipe_name(Pipe pipe) { return joined("<PIPE_", name_of(pipe), ">"); }

/// Translates the instructions of one core.
class Translator {
 public:
  Translator(const Transcript& transcript, int core, const Conventions& conventions,
             const Pointers::Placed& placed, Vocabulary& vocabulary)
      : transcript_(transcript),
        core_(core),
        conventions_(conventions),
        placed_(placed),
        vocabulary_(vocabulary),
        rest_(nth(transcript.cores, core)) {
    for (const Entry& entry : rest_) {
      if (is(entry, Instruction::Kind::unit_wait)) unit_flags_.insert(entry.instruction.number);
    }
  }

  Code run() && {
    const auto& pointers = conventions_.pointers.all();
    for (std::size_t i = 0; i < pointers.size(); ++i) {
      if (pointers[i].is_used[side_of(core_)]) append(placed_.view(i));
    }
    while (!rest_.empty()) {
      const Entry& entry = take();
      if (entry.kind == Entry::Kind::instruction) {
        add_instruction(entry.instruction);
      } else if (entry.kind == Entry::Kind::begin_section) {
        code_.tokens.push_back(
            {Code::Token::Kind::begin_section,
             vocabulary_.number_of(joined(identifier(entry.name), ": ", entry.title)), entry.form});
      } else if (code_.tokens.back().kind == Code::Token::Kind::begin_section) {
        code_.tokens.pop_back();
      } else {
        code_.tokens.push_back({Code::Token::Kind::end_section});
      }
    }
    return std::move(code_);
  }

 private:
  static bool is(const Entry& entry, Instruction::Kind kind) {
    return entry.kind == Entry::Kind::instruction && entry.instruction.kind == kind;
  }

  const Entry& take() {
    tilewright::detail::poll_interrupt();
    return std::exchange(rest_, rest_.subspan(1)).front();
  }

  void append(const Statement& statement) {
    code_.tokens.push_back({Code::Token::Kind::statement, vocabulary_.number_of(statement.text)});
    code_.values.insert(code_.values.end(), statement.values.begin(), statement.values.end());
  }

  void add_instruction(const Instruction& own) {
    if (own.kind == Instruction::Kind::barrier)
      return append(
          {"pto.syncall() mode = #pto.sync_all_mode<hard>, core_type = "
           "#pto.sync_core_type<aiv_only>\n",
           {}});
    if (own.kind == Instruction::Kind::operation) {
      TileStatement statement(vocabulary_);
      const Transcript::Operation& operation = transcript_.operations[own.number];
      write_operation(statement, operation, own.pipe);
      // Two steps of a formula that look alike are not two turns of a loop.
      if (operation.modifiers.is_function &&
          code_.tokens.back().text == vocabulary_.number_of(statement.text))
        statement.text.insert(statement.text.find('\n'), " again");
      return append(statement);
    }
    const Flag& flag = transcript_.flags[own.number];
    if (flag.from.core != flag.to.core) return add_crossing_flag(own, flag);
    // The unit flag is a part of the multiplies and the write-outs.
    if (unit_flags_.contains(own.number)) return;
    if (const Code::Token& last = code_.tokens.back(); last.form == Form::any_order)
      add_spares(last.text, own, flag);
    append({flag_text(own, flag), {flag.id}});
  }

  std::string flag_text(const Instruction& own, const Flag& flag) const {
    const auto [hole, comment] = label(flag);
    return joined(own.waits() ? "pto.wait_flag_dyn[" : "pto.set_flag_dyn[",
                  pipe_name(flag.from.pipe), ", ", pipe_name(flag.to.pipe), ", $", hole, "]",
                  comment);
  }

  /// Any two pipes of a vector core may need a flag, but most are nearly always implied by others.
  void add_spares(int title, const Instruction& own, Flag flag) {
    constexpr std::array pipes{Pipe::mte2, Pipe::vector, Pipe::mte3};
    if (side_of(core_) == cube_side || flag.to.pipe == Pipe::scalar || flag.id == Flag::ids - 1 ||
        code_.spares.contains(title))
      return;
    for (const Pipe from : pipes) {
      for (const Pipe to : pipes) {
        std::tie(flag.from.pipe, flag.to.pipe) = std::pair(from, to);
        if (from != to) code_.spares[title].push_back(vocabulary_.number_of(flag_text(own, flag)));
      }
    }
  }

  /// Returns a name for a flag's id, and the end of its line.
  std::pair<std::string, std::string> label(const Flag& flag) const {
    const auto found = transcript_.meanings.find(flag.key());
    if (found == transcript_.meanings.end() || found->second.buffer == nullptr)
      return {identifier(joined(name_of(flag.from.pipe), " to ", name_of(flag.to.pipe), " flag")),
              "\n"};
    const std::string buffer = identifier(found->second.buffer);
    return {buffer + "_flag", joined("  // ", buffer, " is ", found->second.state, "\n")};
  }

  /// An A2's cube core sets or awaits the same flag of both its vector cores at once.
  void add_crossing_flag(const Instruction& own, const Flag& flag) {
    constexpr Index ids = 11;  // PTO's barriers have the rest.
    constexpr Index second_core = 16;
    const bool is_cube = side_of(core_) == cube_side;
    const bool is_pair =
        is_cube && !rest_.empty() && is(rest_.front(), own.kind) &&
        rest_.front().instruction.number != own.number &&
        crossing_key(transcript_.flags[rest_.front().instruction.number]) == crossing_key(flag);
    if (is_pair) take();
    if (is_cube && !is_pair && conventions_.is_a2())
      refuse("a cube core must set or await a flag for both of its vector cores at once");
    const Index id = std::ranges::find(conventions_.crossing_flags, crossing_key(flag)) -
                     conventions_.crossing_flags.begin();
    if (id == std::ssize(conventions_.crossing_flags))
      refuse(
          "the kernel lacks a flag between cores that this shape needs; emit one for this shape");
    if (id >= ids) refuse("the kernel needs more than ", ids, " flags between cores");
    const auto [hole, comment] = label(flag);
    if (conventions_.is_a2()) {
      // ptoas 0.80 cannot set an id that has been computed, so each id has its own statement.
      if (!own.waits())
        return append({joined("pto.sync.set ", pipe_name(own.pipe), ", ", id, comment), {}});
      // Any such wait stops the scalar pipe, which PTO has no name for here.
      const Pipe pipe = own.pipe == Pipe::scalar ? Pipe::mte2 : own.pipe;
      return append({joined("pto.sync.wait ", pipe_name(pipe), ", $", hole, comment), {id}});
    }
    // A 950's scalar pipe cannot await another core, so V does, and passes that on.
    if (own.pipe == Pipe::scalar) {
      const std::string news = joined("_flag_dyn[<PIPE_V>, <PIPE_S>, %c", Flag::ids - 1, "]\n");
      return append({joined("pto.wait_intra_block <PIPE_V>, $!", hole, " : i64", comment, "pto.set",
                            news, "pto.wait", news),
                     {id}});
    }
    const std::string line = joined(own.waits() ? "pto.wait" : "pto.set", "_intra_block ",
                                    pipe_name(own.pipe), ", $!", hole, " : i64", comment);
    if (is_pair) return append({line + line, {id, id + second_core}});
    append(
        {line, {id + (is_cube && flag.from.member() + flag.to.member() == 2 ? second_core : 0)}});
  }

  void write_operation(TileStatement& statement, const Transcript::Operation& operation,
                       Pipe pipe) {
    const std::string_view name = operation.name;
    if (name == "number")
      refuse(
          "a Gemm's row_index and column_index cannot be emitted; load the numbers from an array");
    if (!operation.modifiers.is_built_in)
      refuse("the operation '", name,
             "' cannot be emitted; it is a node of your own, a callback or other CPU code");
    if (pipe == Pipe::vector) {
      const auto scratch = transcript_.scratch.find(core_);
      return write_vector_operation(
          statement, operation, conventions_.functions,
          scratch != transcript_.scratch.end() ? scratch->second : Range{}, conventions_.is_a2());
    }
    if (name == "multiply") return write_multiply(statement, operation);
    if (name == "L0C→GM" || name == "L0C→UB") return write_sums(statement, operation);
    if (name == "L1→fixpipe") refuse_scales();
    if (name.starts_with("GM→")) {
      if (operation.reads[0].empty()) refuse("a product with K = 0 cannot be emitted");
      const Operand from = placed_.part(statement, operation.reads[0], operation.writes[0]);
      TileStatement::Buffer to = TileStatement::buffer_of(corner(operation.writes[0]));
      if (const Tile& source = operation.reads[0];
          is_fractal(source.format)) {  // PTO loads only whole fractals.
        const FractalLayout whole =
            layout_of(source.format, source.dtype, source.rows(), source.columns());
        to.valid = {whole.mode<0>().extent, whole.mode<1>().extent};
      }
      return statement.operation("tload", from, statement.define(to));
    }
    if (name.ends_with("UB→GM")) {
      const TileStatement::Attributes attributes = adding(statement, operation, pipe);
      const std::array from{statement.define(operation.reads[0])};
      return statement.operation("tstore", from,
                                 placed_.part(statement, operation.writes[0], operation.reads[0]),
                                 attributes);
    }
    if (name == "L1→L0A" || name == "L1→L0B")
      return write_extract(statement, operation.reads[0], corner(operation.writes[0]));
    if (name != "L1→bias") refuse("the operation '", name, "' cannot be emitted");
    if (conventions_.is_a2() && operation.reads[0].dtype == DType::bf16)
      refuse("on an A2, PTO's bias table takes no bf16; turn on through_ub");
    const Operand from = statement.define(operation.reads[0]);
    statement.operation("tmov", from, statement.define(operation.writes[0]));
  }

  /// A store that adds must not overtake its pipe's earlier ones.
  static TileStatement::Attributes adding(TileStatement& statement,
                                          const Transcript::Operation& operation, Pipe pipe) {
    if (!operation.adds) return {};
    statement.line("pto.barrier ", pipe_name(pipe));
    return {{}, {"atomicType = #pto<atomic_type atomic_add>"}};
  }

  /// PTO has no slices of tiles that are made of fractals.
  static const Tile& corner(const Tile& tile) {
    if (!is_fractal(tile.format) || (tile.box_rows.begin == 0 && tile.box_columns.begin == 0))
      return tile;
    if (tile.memory == Memory::l0c)
      refuse(
          "PTO multiplies only into a whole tile of L0C, so the L0 tile must be as high and wide "
          "as the L1 tile");
    refuse("PTO can write a tile of ", name_of(tile.memory), " only from its corner");
  }

  [[noreturn]] static void refuse_scales() {
    refuse("PTO's FIX pipe scales only by one number, from i32 to f16; turn on through_ub");
  }

  static void write_extract(TileStatement& statement, const Tile& from, const Tile& to) {
    TileStatement::Buffer whole = TileStatement::buffer_of(from);
    std::tie(whole.address, whole.valid) = std::pair(from.address, whole.largest);
    const GemmShape slice = TileStatement::buffer_of(to).largest;
    if (from.box_rows.begin + slice.m > whole.largest.m ||
        from.box_columns.begin + slice.n > whole.largest.n)
      refuse("PTO moves only whole L0 tiles out of L1, so the L0 tile must divide the L1 tile");
    const Operand source = statement.define(whole);
    const Operand target = statement.define(to);
    statement.operation("textract",
                        std::array{source, statement.index("row", from.box_rows.begin),
                                   statement.index("column", from.box_columns.begin)},
                        target, {});
  }

  /// Returns whether FIX is told of the sums before the next multiply.
  bool ends_block() const {
    for (const Entry& entry : rest_) {
      if (entry.kind != Entry::Kind::instruction || entry.instruction.pipe != Pipe::cube) continue;
      if (is(entry, Instruction::Kind::operation)) return false;
      if (is(entry, Instruction::Kind::set) &&
          transcript_.flags[entry.instruction.number].to.pipe == Pipe::fix)
        return true;
    }
    return false;
  }

  void write_multiply(TileStatement& statement, const Transcript::Operation& operation) {
    constexpr Index fractals_in_flight = 10;
    if (operation.modifiers.hf32) refuse("PTO's tile instructions have no HF32");
    const Tile& sums = corner(operation.writes[0]);
    const Tile& initial = operation.reads[2];
    const bool adds = initial.memory == Memory::l0c;
    // A small multiply may begin before the last one has written its sums.
    if (adds && ceil_div(sums.rows(), fractal_lines) * ceil_div(sums.columns(), fractal_lines) <
                    fractals_in_flight)
      append({"pto.barrier <PIPE_M>\n", {}});
    std::vector inputs{statement.define(corner(operation.reads[0])),
                       statement.define(corner(operation.reads[1]))};
    const Operand result = statement.define(sums);
    if (adds) inputs.insert(inputs.begin(), result);
    if (initial.memory == Memory::bias) inputs.push_back(statement.define(initial));
    TileStatement::Attributes attributes;
    if (!unit_flags_.empty())
      attributes.after.push_back(
          joined("accPhase = #pto<acc_phase ", ends_block() ? "final>" : "partial>"));
    statement.operation(adds                ? "tmatmul.acc"
                        : inputs.size() > 2 ? "tmatmul.bias"
                                            : "tmatmul",
                        inputs, result, attributes);
  }

  void write_sums(TileStatement& statement, const Transcript::Operation& operation) {
    const Tile& to = operation.writes[0];
    TileStatement::Buffer sums = TileStatement::buffer_of(corner(operation.reads[0]));
    TileStatement::Attributes attributes = adding(statement, operation, Pipe::fix);
    if (!unit_flags_.empty()) attributes.after.emplace_back("stPhase = #pto<st_phase final>");
    if (to.memory == Memory::ub) {
      sums.valid.m = 2 * to.rows();  // Each vector core gets as many rows.
      attributes.after.emplace_back("accToVecMode = #pto.acc_to_vec_mode<dual_mode_split_m>");
      const std::array from{statement.define(sums)};
      return statement.operation("tmov", from, statement.define(to), attributes);
    }
    if (operation.modifiers.relu)
      attributes.after.emplace_back("reluPreMode = #pto<relu_pre_mode normal_relu>");
    std::vector inputs{statement.define(sums)};
    const Operand target = placed_.part(statement, to, operation.reads[0]);
    const bool are_integers = operation.reads[0].dtype == DType::i32;
    if (are_integers && to.dtype == DType::f16) {
      statement.values.push_back(std::bit_cast<std::uint32_t>(operation.modifiers.scale));
      // Here each input is followed by its own type.
      inputs = {{joined(inputs[0].name, " : ", inputs[0].type, ", $!scale"), "i64"}};
    } else if (operation.modifiers.scale != 1) {
      refuse_scales();
    } else if (are_integers ? to.dtype != DType::i32 : !is_element(to.dtype)) {
      refuse("PTO's FIX pipe cannot write ", name_of(operation.reads[0].dtype), " as ",
             name_of(to.dtype), "; turn on through_ub");
    }
    statement.operation("tstore", inputs, target, attributes);
  }

  const Transcript& transcript_;
  int core_;
  const Conventions& conventions_;
  const Pointers::Placed& placed_;
  Vocabulary& vocabulary_;
  std::span<const Entry> rest_;
  std::set<std::uint32_t> unit_flags_;
  Code code_;
};

}  // namespace

void Conventions::add(const Transcript& transcript) {
  chip = transcript.chip;
  pointers.add(transcript);
  for (const Flag& flag : transcript.flags) {
    const auto place = std::ranges::lower_bound(crossing_flags, crossing_key(flag));
    if (flag.from.core != flag.to.core &&
        (place == crossing_flags.end() || *place != crossing_key(flag)))
      crossing_flags.insert(place, crossing_key(flag));
  }
  functions.add(transcript);
}

std::vector<Code> translate(const Transcript& transcript, Side side, const Conventions& conventions,
                            const Pointers::Placed& placed, Vocabulary& vocabulary) {
  std::vector<Code> cores;
  for (int core = 0; core < std::ssize(transcript.cores); ++core) {
    if (side_of(core) == side)
      cores.push_back(Translator(transcript, core, conventions, placed, vocabulary).run());
  }
  return cores;
}

}  // namespace tilewright::aicore::pto
