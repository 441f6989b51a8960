// Round-to-nearest quantisers. For GGUF's formats, they give the same bytes as GGUF's own.

#include "loading.hpp"
#include "tilewright/weights/formats/gguf.hpp"

namespace tilewright::ops {
namespace {

using detail::CodeType;
using detail::GroupedRow;
using Values = std::span<const f32>;

constexpr Index block_depth = formats::unit_depth;

void read_row(const AnyArray& weight, Index row, Range columns, f32* out) {
  weight.visit({{}, {row, 1}, columns}, [&](const auto& values) {
    tile::copy<arch::Portable>(values, row_major(out, 1, columns.size));
  });
}

/// Returns the first value of the largest magnitude, with its sign.
f32 extreme(Values values) {
  f32 found = 0;
  for (const f32 value : values) found = std::abs(value) > std::abs(found) ? value : found;
  return found;
}

f32 inverse_of(f32 scale) {
  return std::copysign(tile::detail::inverse_of(std::abs(scale)), scale);
}

/// Rounds to the nearest integer, with ties to even. The magnitude must be below 2^22.
int nearest(f32 value) { return static_cast<int>(value + 0x1.8p23F - 0x1.8p23F); }

/// The power of two that brings a block's largest magnitude into the top binade of a small float.
int shared_exponent(Values values, int top_exponent) {
  const f32 size = std::abs(extreme(values));
  return size > 0 ? std::max(std::ilogb(size) - top_exponent, -127) : -127;
}

template <class Code>
void join_nibbles(Values values, const Code& code, u8* bytes) {
  for (std::size_t i = 0; i < values.size() / 2; ++i)
    bytes[i] = static_cast<u8>(code(values[i]) | code(values[i + values.size() / 2]) << 4);
}

void q8_0_block(Values values, u8* bytes) {
  const f32 scale = std::abs(extreme(values)) / 127;
  write_element(reinterpret_cast<f16*>(bytes), scale);
  for (std::size_t i = 0; i < values.size(); ++i)
    bytes[2 + i] = static_cast<u8>(std::lround(values[i] * inverse_of(scale)));
}

void q4_0_block(Values values, u8* bytes) {
  const f32 scale = extreme(values) / -8;
  write_element(reinterpret_cast<f16*>(bytes), scale);
  const auto code = [inverse = inverse_of(scale)](f32 value) {
    const volatile f32 scaled =
        value * inverse;  // `volatile` stops the compiler fusing this with the addition.
    return std::min(static_cast<int>(scaled + 8.5F), 15);
  };
  join_nibbles(values, code, bytes + 2);
}

void mxfp4_block(Values values, u8* bytes) {
  constexpr auto& levels = formats::detail::Mxfp4::levels;
  bytes[0] = static_cast<u8>(shared_exponent(values, 2) + 127);
  const auto code = [scale = formats::detail::Mxfp4::scale_for(bytes[0])](f32 value) {
    const f32 twice = 2 * (std::abs(value) / scale);
    int size = 0;  // Ties go towards zero.
    for (std::size_t i = 0; i < 7; ++i)
      size += twice > static_cast<f32>(levels[i] + levels[i + 1]) ? 1 : 0;
    return size > 0 && value < 0 ? size + 8 : size;
  };
  join_nibbles(values, code, bytes + 1);
}

// These write one group's codes and zero point, and return its scale.

f32 int8_group(Values values, u8* codes, u8& /*zero_point*/) {
  const f32 scale = std::abs(extreme(values)) / 127;
  for (const f32 value : values)
    *codes++ = static_cast<u8>(128 + nearest(value * inverse_of(scale)));
  return scale;
}

f32 int4_group(Values values, u8* codes, u8& zero_point) {
  const auto [least, most] = std::minmax_element(values.begin(), values.end());
  const f32 low = std::min(*least, 0.0F);
  const f32 scale = std::max(*most, 0.0F) / 15 - low / 15;
  zero_point = static_cast<u8>(nearest(-low * inverse_of(scale)));
  for (const f32 value : values)
    *codes++ = static_cast<u8>(std::clamp(zero_point + nearest(value * inverse_of(scale)), 0, 15));
  return scale;
}

template <class T>
f32 scaled_to(f32 scale, Values values, u8* codes) {
  for (const f32 value : values) *codes++ = T(scale > 0 ? value / scale : 0).bits;
  return scale;
}

template <class T>
f32 fp8_group(Values values, u8* codes, u8& /*zero_point*/) {
  return scaled_to<T>(std::abs(extreme(values)) / T::largest, values, codes);
}

f32 mxfp8_group(Values values, u8* codes, u8& /*zero_point*/) {
  return scaled_to<f8_e4m3>(std::ldexp(1.0F, shared_exponent(values, 8)), values, codes);
}

struct Quantizer {
  std::string_view name;
  f32 largest;       ///< The largest magnitude for which it has a scale.
  Index group_size;  ///< 0 for a whole row.
  bool fixed_size;

  void (*block)(Values, u8*) = nullptr;
  f32 (*group)(Values, u8*, u8&) = nullptr;
  detail::GroupedForm form{};
};

constexpr f32 any = std::numeric_limits<f32>::max();
constexpr f32 largest_f16 = 65504;

constexpr detail::GroupedForm floats_of(CodeType codes, DType scale_type = DType::f32) {
  return {codes, false, scale_type, ActivationFormat::floating};
}

constexpr std::array<Quantizer, 9> quantizers{{
    {"int8",
     any,
     0,
     false,
     nullptr,
     int8_group,
     {CodeType::int8, false, DType::f32, ActivationFormat::int8}},
    {"int4",
     any / 2,
     128,
     false,
     nullptr,
     int4_group,
     {CodeType::int4, true, DType::f32, ActivationFormat::int8}},
    {"fp8", any, 0, false, nullptr, fp8_group<f8_e4m3>, floats_of(CodeType::e4m3)},
    {"fp8_e4m3", any, 0, false, nullptr, fp8_group<f8_e4m3>, floats_of(CodeType::e4m3)},
    {"fp8_e5m2", any, 0, false, nullptr, fp8_group<f8_e5m2>, floats_of(CodeType::e5m2)},
    {"mxfp4", any, block_depth, true, mxfp4_block},
    {"mxfp8", any, block_depth, true, nullptr, mxfp8_group, floats_of(CodeType::e4m3, DType::bf16)},
    {"q8_0", 127 * largest_f16, block_depth, true, q8_0_block},
    {"q4_0", 8 * largest_f16, block_depth, true, q4_0_block},
}};

Result<Quantizer> find_quantizer(std::string_view format) {
  for (const Quantizer& quantizer : quantizers) {
    if (detail::same_name(format, quantizer.name)) return quantizer;
  }
  std::string known;
  for (const Quantizer& quantizer : quantizers)
    known.append(known.empty() ? "" : ", ").append(quantizer.name);
  return invalid_value("format is '", format, "'; it must be one of ", known);
}

Status check_values(const AnyArray& weight, const Quantizer& quantizer) {
  std::vector<f32> values(static_cast<std::size_t>(weight.columns()));
  for (Index row = 0; row < weight.rows() && !values.empty(); ++row) {
    tilewright::detail::poll_interrupt(weight.columns() * bytes_of<f32>);
    read_row(weight, row, {0, weight.columns()}, values.data());
    const auto bad = std::find_if_not(values.begin(), values.end(), [&](f32 value) {
      return std::abs(value) <= quantizer.largest;
    });
    if (bad == values.end()) continue;
    return invalid_value("weight[", row, ", ", bad - values.begin(), "] is ", std::to_string(*bad),
                         "; it must be finite",
                         std::isfinite(*bad)
                             ? ", and small enough for the scales of " + std::string(quantizer.name)
                             : "");
  }
  return {};
}

}  // namespace

Result<Weights> quantize(const AnyArray& weight, std::string_view format, Index group_size,
                         const Context& context) {
  const Result<Quantizer> quantizer = find_quantizer(format);
  TILEWRIGHT_TRY(quantizer.status());
  TILEWRIGHT_TRY(detail::check_is_matrix("weight", weight, detail::Kinds::floats, "[N, K]"));
  const Index n = weight.rows();
  const Index k = weight.columns();
  TILEWRIGHT_TRY(detail::check_weight_shape(n, k));
  if (group_size < -1)
    return invalid_value("group_size is ", group_size,
                         "; it must be positive, or -1 for a whole row");
  if (quantizer->fixed_size) {
    if (group_size != 0 && group_size != block_depth)
      return invalid_value("group_size is ", group_size, "; for ", format, " it must be ",
                           block_depth);
    TILEWRIGHT_TRY(tilewright::detail::check_whole_blocks(k, format, block_depth));
  }
  TILEWRIGHT_TRY(
      tilewright::detail::catching_allocation([&] { return check_values(weight, *quantizer); }));

  if (quantizer->block != nullptr) {
    const auto block = [&](Index row, Index first, u8* bytes) {
      std::array<f32, block_depth> values;
      read_row(weight, row, {first, block_depth}, values.data());
      quantizer->block(values, bytes);
      return bytes;
    };
    return detail::pack_gguf_blocks(quantizer->name, n, k, block, context);
  }

  const Index asked = group_size != 0 ? group_size : quantizer->group_size;
  const Index size = asked > 0 ? std::min(asked, k) : k;
  const auto read = [&](Index row, const GroupedRow& to) {
    std::vector<f32> values(static_cast<std::size_t>(k));
    read_row(weight, row, {0, k}, values.data());
    for (Index group = 0; group * size < k; ++group) {
      const Range own = Range{0, k}.part(group * size, size);
      const f32 scale =
          quantizer->group({values.data() + own.begin, static_cast<std::size_t>(own.size)},
                           to.codes + own.begin, to.zero_points[group]);
      with_element(quantizer->form.scale_type, [&]<class T>(T) {
        write_element(reinterpret_cast<T*>(to.scales) + group, scale);
      });
    }
  };
  return detail::pack_groups(quantizer->form, n, detail::Grouping::even(k, size), read, context);
}

}  // namespace tilewright::ops
