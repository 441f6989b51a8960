#include "vector_functions.hpp"

#include "tilewright/aicore/arch/scratch.hpp"

namespace tilewright::aicore::pto {
namespace {

using Buffer = TileStatement::Buffer;
using detail::Broadcasts;

/// erf(x) = 2 sigmoid(x P(x²)) − 1 within 6e-8, for these terms of P and an x² that is cut off at
/// 16. They are a least-squares fit, reweighted towards the largest errors.
constexpr std::array erf_terms{3.17921612e-07F,  -1.19714007e-05F, 1.79425286e-04F,
                               -1.25143943e-03F, -3.68767086e-04F, 0.205530963F,
                               2.25675941F};

/// gelu_tanh(x) = x sigmoid(x P(x²)).
constexpr std::array gelu_tanh_terms{0.0713548163F, 1.59576912F};

[[noreturn]] void refuse_operation(std::string_view name) {
  if (name == "map" || name == "reduce rows" || name == "reduce columns")
    refuse(name == "map" ? "the function of a tw::map"
                         : "the function of a row_reduce or a column_reduce",
           " is CPU code, which PTO cannot express; write it with the library's functions");
  refuse("the operation '", name, "' cannot be emitted");
}

/// Returns PTO's mode for a function that compares, and otherwise null.
const char* comparison_of(std::string_view name) {
  for (const auto& [function, mode] : {std::pair{"less", "lt"},
                                       {"less_equal", "le"},
                                       {"greater", "gt"},
                                       {"greater_equal", "ge"}}) {
    if (name == function) return mode;
  }
  return nullptr;
}

/// The result may be in the place of an input, so each function writes it only with the last
/// instruction that needs an input. The model leaves it as much scratch as `scratch_strips` says.
class VectorWriter {
 public:
  VectorWriter(TileStatement& statement, const Functions& functions, Buffer result, Range scratch,
               bool needs_barriers)
      : statement_(statement),
        functions_(functions),
        shape_(std::move(result)),
        scratch_(scratch),
        needs_barriers_(needs_barriers),
        result_(statement.define(shape_)) {}

  void cast(const Tile& from, DType type) {
    if (from.dtype == type) return move(from, result_);
    cast({input(from), from.dtype, pitch_of(from)}, {result_, type, shape_.largest.n});
  }

  void add(const Tile& more, const Tile& total) {
    run("tadd", {input(total), input(more)}, result_);
  }

  /// A reduction of rows needs room for its partial results.
  void reduce(std::string_view instruction, const Tile& from) {
    shape_ = TileStatement::buffer_of(from);
    std::vector inputs{statement_.define(shape_)};
    if (instruction.starts_with("trow")) inputs.push_back(temporary(0));
    run(instruction, inputs, result_);
  }

  void call(const Transcript::Operation& operation) {
    const std::string_view name = operation.name;
    const Broadcasts broadcasts = functions_.broadcasts_of(operation);
    const auto& numbers = operation.modifiers.numbers;
    const auto whole = [&](std::size_t i) {
      return spread(operation.reads[i + 1], numbers[i], broadcasts[i], static_cast<Index>(i));
    };
    // Some instructions take only tiles of one pitch.
    const auto alike = [&](std::size_t i) {
      if (numbers[i] || broadcasts[i] != std::array{false, false} ||
          has_pitch(operation.reads[i + 1]))
        return whole(i);
      Operand copy = temporary(static_cast<Index>(i));
      move(operation.reads[i + 1], copy);
      return copy;
    };
    if (name == "broadcast") {
      const DType type = operation.writes[0].dtype;
      if (type != DType::f32)
        return cast({alike(0), DType::f32, shape_.largest.n}, {result_, type, shape_.largest.n});
      if (numbers[0]) return run("texpands", {given(*numbers[0])}, result_);
      if (broadcasts[0] == std::array{false, false}) return move(operation.reads[1], result_);
      return with_number("tmuls", whole(0), 1, result_);
    }
    for (const auto& [function, suffix] : {std::pair{"add", "add"},
                                           {"subtract", "sub"},
                                           {"multiply", "mul"},
                                           {"divide", "div"},
                                           {"maximum", "max"},
                                           {"minimum", "min"}}) {
      if (name != function) continue;
      if (numbers[1]) return run(joined("t", suffix, "s"), {whole(0), given(*numbers[1])}, result_);
      const Tile& y = operation.reads[2];
      if (broadcasts[1] == std::array{true, false} && y.address != shape_.address)
        return run(joined("tcolexpand", suffix), {alike(0), input(y)}, result_);
      return run(joined("t", suffix), {whole(0), whole(1)}, result_);
    }
    if (const char* const mode = comparison_of(name)) {
      const Operand mask = compare({alike(0), alike(1)}, mode);
      const Operand ones = spread({}, 1.0F, {}, 0);
      return select(mask, ones, spread({}, 0.0F, {}, 1));
    }
    if (name != "where") return call_unary(name, name.starts_with("round") ? alike(0) : whole(0));
    const Operand mask = compare({alike(0), spread({}, 0.0F, {}, 1)}, "ne");
    const Operand x = alike(1);
    select(mask, x, alike(2));
  }

 private:
  void run(std::string_view name, const std::vector<Operand>& inputs, const Operand& output,
           const std::string& attributes = {}) {
    statement_.operation(name, inputs, output, {attributes});
    if (needs_barriers_) statement_.line("pto.barrier <PIPE_V>");
  }

  static Index pitch_of(const Tile& tile) { return tile.layout.mode<1>().extent; }
  bool has_pitch(const Tile& tile) const { return pitch_of(tile) == shape_.largest.n; }

  struct Typed {
    Operand tile;
    DType dtype;
    Index pitch;
  };

  /// No instruction converts between bytes and f32, between integers and 16-bit floats, or between
  /// tiles of two pitches.
  void cast(Typed from, const Typed& to) {
    widest_ = std::max({widest_, from.pitch, to.pitch});
    const auto write = [&](const Typed& next) {
      from.pitch == next.pitch ? convert(from.tile, next.tile, next.dtype)
                               : with_number("tmuls", from.tile, 1, next.tile);
      from = next;
    };
    const auto step = [&](DType type, Index pitch, Index strip) {
      write({statement_.define(strip_buffer(strip, type, pitch)), type, pitch});
    };
    if (is_byte(from.dtype)) step(DType::f16, from.pitch, 1);
    if (from.dtype != DType::f32 && (to.dtype != DType::f32 || from.pitch != to.pitch))
      step(DType::f32, from.pitch, 0);
    if (to.dtype != DType::f32 && from.pitch != to.pitch) step(DType::f32, to.pitch, 2);
    if (is_byte(to.dtype)) {
      step(DType::f32, to.pitch, 0);  // This rounds to integers, which f16 then holds exactly.
      step(DType::f16, to.pitch, 1);
    }
    write(to);
  }

  /// An A2 moves only between tiles of one pitch.
  void move(const Tile& from, const Operand& to) {
    if (has_pitch(from)) return run("tmov", {input(from)}, to);
    if (from.dtype != DType::f32)
      refuse("PTO cannot copy a tile of ", name_of(from.dtype), " into a part of a wider one");
    with_number("tmuls", input(from), 1, to);
  }

  Operand given(f32 number) {
    return functions_.is_literal(number) ? statement_.number(number)
                                         : statement_.varying_number(number);
  }

  void with_number(std::string_view name, const Operand& x, f32 number, const Operand& output) {
    run(name, {x, statement_.number(number)}, output);
  }

  /// Rounds to the nearest, and ties to even. Integers saturate, and floats overflow.
  void convert(const Operand& from, const Operand& to, DType type) {
    run("tcvt", {from}, to,
        joined("rmode = #pto<round_mode RINT>, satmode = #pto<saturation_mode ",
               is_element(type) ? "OFF>" : "ON>"));
  }

  Operand input(const Tile& tile, bool is_column = false) {
    Buffer own = TileStatement::buffer_of(tile);
    if (!is_column) own.valid.n = shape_.valid.n;
    own.largest.m = shape_.largest.m;
    return statement_.define(own);
  }

  detail::Scratch room() const { return {shape_.largest.m, std::max(widest_, shape_.largest.n)}; }

  Buffer in_scratch(Index begin, Index end, DType type, Index pitch) const {
    if (end > scratch_.size)
      refuse("a vector core has ", scratch_.size, " bytes of scratch, and a function of ",
             shape_.name, " needs ", end);
    return {"scratch",
            Memory::ub,
            type_name(type),
            Format::row,
            {shape_.largest.m, pitch},
            scratch_.begin + begin,
            shape_.valid};
  }

  Buffer strip_buffer(Index strip, DType type, Index pitch) {
    const Index place = strips_.try_emplace(strip, std::ssize(strips_)).first->second;
    return in_scratch(room().bytes(place), room().bytes(place + 1), type, pitch);
  }

  Operand temporary(Index strip) {
    return statement_.define(strip_buffer(strip, DType::f32, shape_.largest.n));
  }

  /// Returns an input in the result's shape, in a strip of scratch if it must be repeated.
  Operand spread(const Tile& tile, std::optional<f32> number, std::array<bool, 2> axes,
                 Index strip) {
    if (!number && axes == std::array{false, false}) return input(tile);
    Operand whole = temporary(strip);
    if (number) {
      run("texpands", {given(*number)}, whole);
    } else if (axes == std::array{true, true}) {
      Buffer row = strip_buffer(strip, DType::f32, shape_.largest.n);
      row.valid.m = 1;
      const Operand first = statement_.define(row);
      run("trowexpand", {input(tile, true)}, first);
      run("tcolexpand", {first}, whole);
    } else {
      run(axes[0] ? "tcolexpand" : "trowexpand", {input(tile, axes[1])}, whole);
    }
    return whole;
  }

  Buffer mask_buffer() const {
    Buffer mask = in_scratch(0, room().bytes(0), DType::u8, room().mask_pitch());
    mask.name = "mask";
    mask.valid.n = ceil_div(shape_.valid.n, 8);
    return mask;
  }

  Operand compare(const std::vector<Operand>& inputs, std::string_view mode) {
    Operand mask = statement_.define(mask_buffer());
    run("tcmp", inputs, mask, joined("cmpMode = #pto<cmp ", mode, ">"));
    return mask;
  }

  void select(const Operand& mask, const Operand& x, const Operand& y) {
    const Buffer bits = mask_buffer();
    const Operand spare = statement_.define({"spare",
                                             Memory::ub,
                                             "ui32",
                                             Format::row,
                                             {1, 16},
                                             bits.address + bits.largest.m * bits.largest.n,
                                             {1, 16}});
    run("tsel", {mask, x, y, spare}, result_);
  }

  /// Returns 1 + exp(factor × x), in scratch.
  Operand one_plus_exp(const Operand& x, f32 factor) {
    Operand own = temporary(2);
    with_number("tmuls", x, factor, own);
    run("texp", {own}, own);
    with_number("tadds", own, 1, own);
    return own;
  }

  /// Returns x P(min(scale × x², limit)), in scratch. P's highest term comes first.
  Operand odd_polynomial(const Operand& x, std::span<const f32> terms, f32 scale, f32 limit) {
    const Operand square = temporary(1);
    Operand sum = temporary(2);
    run("tmul", {x, x}, square);
    if (scale != 1) with_number("tmuls", square, scale, square);
    with_number("tmins", square, limit, square);
    with_number("tmuls", square, terms[0], sum);
    for (std::size_t i = 1; i < terms.size(); ++i) {
      with_number("tadds", sum, terms[i], sum);
      run("tmul", {sum, i + 1 < terms.size() ? square : x}, sum);
    }
    return sum;
  }

  /// Writes 2 / divisor − 1, which is tanh(x) if the divisor is 1 + exp(−2x).
  void write_tanh(const Operand& divisor) {
    run("tdivs", {statement_.number(2), divisor}, result_);
    with_number("tadds", result_, -1, result_);
  }

  void call_unary(std::string_view name, const Operand& x) {
    constexpr f32 root_half = 0.707106781F;
    for (const auto& [function, instruction] : {std::pair{"negative", "tneg"},
                                                {"abs", "tabs"},
                                                {"sqrt", "tsqrt"},
                                                {"exp", "texp"},
                                                {"log", "tlog"},
                                                {"relu", "trelu"}}) {
      if (name == function) return run(instruction, {x}, result_);
    }
    if (name == "round_to_integer") return convert(x, result_, DType::f32);
    if (name == "sigmoid")
      return run("tdivs", {statement_.number(1), one_plus_exp(x, -1)}, result_);
    if (name == "silu") return run("tdiv", {x, one_plus_exp(x, -1)}, result_);
    if (name == "tanh") return write_tanh(one_plus_exp(x, -2));
    if (name == "erf") return write_tanh(one_plus_exp(odd_polynomial(x, erf_terms, 1, 16), -1));
    if (name == "gelu")
      return run("tdiv", {x, one_plus_exp(odd_polynomial(x, erf_terms, 0.5F, 16), -root_half)},
                 result_);
    if (name == "gelu_tanh")
      return run("tdiv", {x, one_plus_exp(odd_polynomial(x, gelu_tanh_terms, 1, 1e4F), -1)},
                 result_);
    if (name == "log1p") {
      with_number("tadds", x, 1, result_);
      return run("tlog", {result_}, result_);
    }
    if (name != "round_to_f16" && name != "round_to_bf16") refuse_operation(name);
    const DType type = name == "round_to_f16" ? DType::f16 : DType::bf16;
    const Typed narrow{statement_.define(strip_buffer(1, type, room().pitch())), type,
                       room().pitch()};
    cast({x, DType::f32, shape_.largest.n}, narrow);
    cast(narrow, {result_, DType::f32, shape_.largest.n});
  }

  TileStatement& statement_;
  const Functions& functions_;
  Buffer shape_;      // That of the scratch, and of the inputs.
  Index widest_ = 0;  // The pitch of any wider input that passes through the scratch.
  Range scratch_;
  std::map<Index, Index> strips_;  // The places in the scratch of those that have been used.
  bool needs_barriers_;
  Operand result_;
};

}  // namespace

void write_vector_operation(TileStatement& statement, const Transcript::Operation& operation,
                            const Functions& functions, Range scratch, bool needs_barriers) {
  const std::string_view name = operation.name;
  const bool is_function = operation.modifiers.is_function;
  if (is_function) statement.line("// ", name);
  Buffer result = TileStatement::buffer_of(operation.writes[0]);
  // A mask has a bit for each element, and PTO's simulator needs its rows to be whole bytes.
  if (name == "where" || comparison_of(name) != nullptr)
    result.valid.n = round_up(result.valid.n, 8);
  VectorWriter writer(statement, functions, result, scratch, needs_barriers);
  if (!is_function) {
    return name == "add" ? writer.add(operation.reads[0], operation.reads[1])
                         : writer.cast(operation.reads[0], operation.writes[0].dtype);
  }
  for (const Tile& own : operation.reads.used) {
    if (!own.empty() && own.dtype != DType::f32)
      refuse("'", name, "' of a tile of ", name_of(own.dtype), " cannot be emitted");
  }
  for (const auto& [function, instruction] : {std::pair{"row sum", "trowsum"},
                                              {"row max", "trowmax"},
                                              {"column sum", "tcolsum"},
                                              {"column max", "tcolmax"}}) {
    if (name == function) return writer.reduce(instruction, operation.reads[1]);
  }
  if (!operation.modifiers.is_elementwise) refuse_operation(name);
  writer.call(operation);
}

}  // namespace tilewright::aicore::pto
