#include "vector_functions.hpp"

#include "tilewright/aicore/arch/core.hpp"

namespace tilewright::aicore::pto {
namespace {

using Buffer = TileStatement::Buffer;

/// erf(x) = 2 sigmoid(x P(x²)) − 1 within 6e-8, for these terms of P and an x² that is cut off at
/// 16. They are a least-squares fit, reweighted towards the largest errors.
constexpr std::array erf_terms{3.17921612e-07F,  -1.19714007e-05F, 1.79425286e-04F,
                               -1.25143943e-03F, -3.68767086e-04F, 0.205530963F,
                               2.25675941F};

/// gelu_tanh(x) = x sigmoid(x P(x²)).
constexpr std::array gelu_tanh_terms{0.0713548163F, 1.59576912F};

/// The result may be in the place of an input, so each function writes it only with the last
/// instruction that needs an input.
class VectorWriter {
 public:
  VectorWriter(TileStatement& statement, Buffer result, const Tile* scratch, bool needs_barriers)
      : statement_(statement),
        shape_(std::move(result)),
        scratch_(scratch),
        needs_barriers_(needs_barriers),
        result_(statement.define(shape_)) {}

  void cast(const Tile& from, DType type) {
    Operand value = input(from);
    // No instruction converts between bytes and f32, or between integers and 16-bit floats.
    DType now = from.dtype;
    const auto step = [&](DType next, Index place) {
      const Operand to = temporary(place, next);
      convert(std::exchange(value, to), to, next);
      now = next;
    };
    if (now == type) return run("tmov", {value}, result_);
    if (is_byte(now)) step(DType::f16, 1);
    if (now != DType::f32 && type != DType::f32) step(DType::f32, 0);
    if (is_byte(type)) {
      step(DType::f32, 2);
      step(DType::f16, 1);
    }
    convert(value, result_, type);
  }

  void add(const Tile& more, const Tile& total) {
    run("tadd", {input(total), input(more)}, result_);
  }

  void call(const Transcript::Operation& operation, const Broadcasts& broadcasts) {
    const std::string_view name = operation.name;
    const auto& numbers = operation.modifiers.numbers;
    const auto whole = [&](std::size_t i) {
      return spread(operation.reads[i + 1], numbers[i], broadcasts[i], static_cast<Index>(i));
    };
    for (const auto& [function, suffix] : {std::pair{"add", "add"},
                                           {"subtract", "sub"},
                                           {"multiply", "mul"},
                                           {"divide", "div"},
                                           {"maximum", "max"},
                                           {"minimum", "min"}}) {
      if (name != function) continue;
      const Operand x = whole(0);
      if (numbers[1])
        return run(joined("t", suffix, "s"), {x, statement_.number(*numbers[1])}, result_);
      const Tile& y = operation.reads[2];
      if (broadcasts[1] == std::array{true, false} && y.address != shape_.address)
        return run(joined("tcolexpand", suffix), {x, input(y)}, result_);
      return run(joined("t", suffix), {x, whole(1)}, result_);
    }
    for (const auto& [function, mode] : {std::pair{"less", "lt"},
                                         {"less_equal", "le"},
                                         {"greater", "gt"},
                                         {"greater_equal", "ge"}}) {
      if (name != function) continue;
      const Operand mask = compare({whole(0), whole(1)}, mode);
      const Operand ones = spread({}, 1.0F, {}, 0);
      return select(mask, ones, spread({}, 0.0F, {}, 1));
    }
    if (name != "where") return call_unary(name, whole(0));
    const Operand mask = compare({whole(0), spread({}, 0.0F, {}, 1)}, "ne");
    const Operand x = whole(1);
    select(mask, x, whole(2));
  }

 private:
  void run(std::string_view name, const std::vector<Operand>& inputs, const Operand& output,
           const std::string& attributes = {}) {
    statement_.operation(name, inputs, output, {attributes});
    if (needs_barriers_) statement_.line("pto.barrier <PIPE_V>");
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

  /// Strip `Core::scratch_strips` is the room for a mask.
  Buffer scratch(Index strip, std::string_view type, Index columns) const {
    if (scratch_ == nullptr || scratch_->rows() < shape_.largest.m ||
        scratch_->columns() * line_bytes < shape_.largest.n)
      refuse("a vector core has reserved no scratch for its functions");
    return {"scratch",
            Memory::ub,
            type,
            Format::row,
            {shape_.largest.m, columns},
            scratch_->address + strip * scratch_->bytes(),
            shape_.valid};
  }

  Operand temporary(Index strip, DType type = DType::f32) {
    return statement_.define(
        scratch(strip, type_name(type), scratch_ != nullptr ? scratch_->columns() : 0));
  }

  /// Returns an input in the result's shape, in a strip of scratch if it must be repeated.
  Operand spread(const Tile& tile, std::optional<f32> number, std::array<bool, 2> axes,
                 Index strip) {
    if (!number && axes == std::array{false, false}) return input(tile);
    Operand whole = temporary(strip);
    if (number) {
      run("texpands", {statement_.number(*number)}, whole);
    } else if (axes == std::array{true, true}) {
      Buffer row = scratch(strip, "f32", scratch_->columns());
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
    Buffer mask =
        scratch(Core::scratch_strips, "ui8", round_up(ceil_div(shape_.largest.n, 8), line_bytes));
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
    for (const auto& [function, instruction] : {std::pair{"broadcast", "tmov"},
                                                {"negative", "tneg"},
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
    if (name != "round_to_f16" && name != "round_to_bf16")
      refuse(name == "map" ? "the function of a tw::map" : name,
             " is CPU code, which PTO cannot express; write it with the library's functions");
    const DType type = name == "round_to_f16" ? DType::f16 : DType::bf16;
    const Operand narrow = temporary(1, type);
    convert(x, narrow, type);
    convert(narrow, result_, DType::f32);
  }

  TileStatement& statement_;
  Buffer shape_;
  const Tile* scratch_;
  bool needs_barriers_;
  Operand result_;
};

}  // namespace

Broadcasts broadcasts_of(const Transcript::Operation& operation) {
  Broadcasts all{};
  const Tile& result = operation.writes[0];
  for (std::size_t i = 0; i < all.size(); ++i) {
    const Tile& own = operation.reads[i + 1];
    all[i] = {own.rows() < result.rows(), own.columns() < result.columns()};
  }
  return all;
}

void write_vector_operation(TileStatement& statement, const Transcript::Operation& operation,
                            const Broadcasts& broadcasts, const Tile* scratch,
                            bool needs_barriers) {
  const std::string_view name = operation.name;
  const bool is_function = operation.modifiers.step >= 0;
  for (std::size_t i = 0; is_function && i < broadcasts.size(); ++i) {
    const auto [down, along] = broadcasts_of(operation)[i];
    if ((down && !broadcasts[i][0]) || (along && !broadcasts[i][1]))
      refuse("an input of ", name, " is repeated, and the kernel's is not");
  }
  if (is_function) statement.line("// ", name);
  Buffer result = TileStatement::buffer_of(operation.writes[0]);
  // A mask has a bit for each element, and PTO's simulator needs its rows to be whole bytes.
  if (name == "where" || name.starts_with("less") || name.starts_with("greater"))
    result.valid.n = round_up(result.valid.n, 8);
  VectorWriter writer(statement, result, scratch, needs_barriers);
  if (is_function) return writer.call(operation, broadcasts);
  if (name == "add") return writer.add(operation.reads[0], operation.reads[1]);
  writer.cast(operation.reads[0], operation.writes[0].dtype);
}

}  // namespace tilewright::aicore::pto
