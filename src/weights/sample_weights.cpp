#include "loading.hpp"

namespace tilewright::ops {
namespace {

bool is_gguf_block_type(std::string_view name) {
  const Result<Weights> none = pack_gguf({}, name, 0, 0);
  return none.ok() && none->quantized() != nullptr;
}

Result<Weights> quantized_ones(std::string_view format, Index n, Index k, const Context& context) {
  static constexpr f32 one = 1;
  return quantize(Matrix<const f32>(&one, Layout(mode(n, 0), mode(k, 0))), format, 0, context);
}

}  // namespace

bool is_quantized_format(std::string_view name) {
  return is_gguf_block_type(name) || quantized_ones(name, 0, 0, {}).ok();
}

Result<Weights> sample_weights(std::string_view format, Index n, Index k, const Context& context) {
  if (!is_quantized_format(format)) {
    return invalid_value("b's format is '", format,
                         "'; it must be f32, f16, bf16, a format of quantize or a GGUF type");
  }
  if (!is_gguf_block_type(format)) return quantized_ones(format, n, k, context);

  // In every GGUF type, a block of these bytes has weights that are finite and not subnormal.
  std::array<u8, 256> bytes{};
  bytes.fill(0x3c);
  const auto block = [&](Index /*row*/, Index /*first*/, u8* /*buffer*/) { return bytes.data(); };
  return detail::pack_gguf_blocks(format, n, k, block, context);
}

}  // namespace tilewright::ops
