#include "loading.hpp"
#include "tilewright/weights/formats/gguf_codebook.hpp"
#include "tilewright/weights/formats/gguf_k.hpp"
#include "tilewright/weights/formats/gguf_ternary.hpp"

namespace tilewright::ops {
namespace {

using detail::GgufBlocks;

struct GgufType {
  std::string_view name;
  Index depth;
  Index bytes;
  Result<QuantizedWeights> (*pack)(Index n, Index k, GgufBlocks blocks, const Context& context);
  const tile::detail::Decoder& (*decoder)();
  void (*write)(const std::byte* block, Index column, u8* bytes);
};

template <class F>
constexpr GgufType type_of() {
  return {F::name,
          decltype(F::codes)::depth,
          F::source_bytes,
          [](Index n, Index k, GgufBlocks blocks, const Context& context) {
            const auto fill = [&](F& block, Index column, Index row, Index first) {
              std::array<u8, F::source_bytes> buffer;
              block.read(column, blocks(row, first, buffer.data()));
            };
            return QuantizedWeights::pack<F>(n, k, fill, context);
          },
          &tile::detail::decoder_of<F>,
          [](const std::byte* block, Index column, u8* bytes) {
            reinterpret_cast<const F*>(block)->write(column, bytes);
          }};
}

constexpr std::array gguf_types = [] {
  using namespace formats::detail;
  return std::array{type_of<Q8_0>(),    type_of<Q4_0>(),   type_of<Q4_1>(),   type_of<Q5_0>(),
                    type_of<Q5_1>(),    type_of<Q2_K>(),   type_of<Q3_K>(),   type_of<Q4_K>(),
                    type_of<Q5_K>(),    type_of<Q6_K>(),   type_of<IQ1_S>(),  type_of<IQ1_M>(),
                    type_of<IQ2_XXS>(), type_of<IQ2_XS>(), type_of<IQ2_S>(),  type_of<IQ3_XXS>(),
                    type_of<IQ3_S>(),   type_of<IQ4_NL>(), type_of<IQ4_XS>(), type_of<TQ1_0>(),
                    type_of<TQ2_0>(),   type_of<Mxfp4>(),  type_of<Nvfp4>()};
}();

Result<GgufType> find_type(std::string_view name) {
  for (const GgufType& type : gguf_types) {
    if (detail::same_name(name, type.name)) return type;
  }
  std::string known;
  for (const GgufType& type : gguf_types) known.append(type.name).append(", ");
  std::ranges::transform(known, known.begin(), tilewright::detail::upper);
  return invalid_value("the GGUF type is '", name, "'; it must be one of ", known,
                       "F32, F16, BF16");
}

Status check_bytes(std::span<const u8> raw, Index needed, std::string_view type, Index n, Index k) {
  if (std::ssize(raw) == needed) return {};
  return invalid_value("raw has ", raw.size(), " bytes; it must have ", needed, " for [", n, ", ",
                       k, "] of ", type);
}

}  // namespace

Result<Weights> detail::pack_gguf_blocks(std::string_view type, Index n, Index k, GgufBlocks blocks,
                                         const Context& context) {
  const Result<GgufType> found = find_type(type);
  TILEWRIGHT_TRY(found.status());
  return weights_of(found->pack(n, k, blocks, context));
}

Result<Index> detail::gguf_block_depth(std::string_view type) {
  const Result<GgufType> found = find_type(type);
  TILEWRIGHT_TRY(found.status());
  return found->depth;
}

Result<std::vector<u8>> detail::unpack_gguf(const tilewright::detail::WeightStorage& storage,
                                            const Context& context) {
  const Result<GgufType> type = find_type(storage.decoder->name);
  if (!type.ok() || &type->decoder() != storage.decoder)
    return invalid_value(storage.decoder->name, " is your own format, with no published layout");
  const Index blocks =
      storage.k > 0 ? ceil_div(storage.first_column() + storage.k, type->depth) : 0;
  std::vector<u8> raw(static_cast<std::size_t>(storage.n * blocks * type->bytes));
  TILEWRIGHT_TRY(storage.fill_rows(context, [&](Range rows) {
    for (Index i = rows.begin * blocks; i < rows.end() * blocks; ++i) {
      type->write(storage.panel_of(i / blocks) + i % blocks * storage.decoder->block_bytes,
                  i / blocks % tile::panel_width, raw.data() + i * type->bytes);
    }
  }));
  return raw;
}

Result<Weights> pack_gguf(std::span<const u8> raw, std::string_view type, Index n, Index k,
                          const Context& context) {
  TILEWRIGHT_TRY(detail::check_weight_shape(n, k));
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    if (!detail::same_name(type, name_of(dtype))) continue;
    TILEWRIGHT_TRY(check_bytes(raw, n * k * element_bytes(dtype), type, n, k));
    return pack({raw.data(), dtype, ArrayLayout(std::array{n, k})}, context);
  }

  const Result<GgufType> found = find_type(type);
  TILEWRIGHT_TRY(found.status());
  TILEWRIGHT_TRY(tilewright::detail::check_whole_blocks(k, type, found->depth));
  TILEWRIGHT_TRY(check_bytes(raw, n * (k / found->depth) * found->bytes, type, n, k));
  const auto block = [&](Index row, Index first, u8* /*buffer*/) {
    return raw.data() + (row * k + first) / found->depth * found->bytes;
  };
  return detail::weights_of(found->pack(n, k, block, context));
}

}  // namespace tilewright::ops
