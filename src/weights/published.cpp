// Converts between packed weights and their formats' published layouts.

#include "checkpoint.hpp"

namespace tilewright::ops {
namespace {

using detail::CodeType;
using tilewright::detail::nth;
using tilewright::detail::WeightStorage;

std::optional<CodeType> code_type_of(std::string_view format) {
  if (format == "int4") return CodeType::int4;
  if (format == "int8") return CodeType::int8;
  if (format == "fp8_e4m3") return CodeType::e4m3;
  return format == "fp8_e5m2" ? std::optional(CodeType::e5m2) : std::nullopt;
}

bool are_integers(CodeType codes) { return codes == CodeType::int4 || codes == CodeType::int8; }
Index row_bytes_of(CodeType codes, Index k) { return codes == CodeType::int4 ? ceil_div(k, 2) : k; }
std::vector<u8> zero_bytes(Index count) { return std::vector<u8>(static_cast<std::size_t>(count)); }

template <class T>
std::vector<u8> unpack_floats(const PackedWeights<T>& packed) {
  std::vector<u8> data = zero_bytes(packed.n() * packed.k() * bytes_of<T>);
  u8* next = data.data();
  for (Index row = 0; row < packed.n() && !data.empty(); ++row) {
    tilewright::detail::poll_interrupt(packed.k() * bytes_of<T>);
    for (Index k = 0; k < packed.k(); ++k, next += sizeof(T))
      tilewright::detail::write_unaligned(next, T(packed(row, k)));
  }
  return data;
}

Status unpack_codes(const WeightStorage& storage, CodeType codes, PublishedWeights& to,
                    const Context& context) {
  const tilewright::detail::GroupedReader reader(storage.source({}), {0, to.k});
  const Index groups = reader.groups();
  const Index row_bytes = row_bytes_of(codes, to.k);
  const Index scale_bytes = groups * element_bytes(storage.scale_type);
  to.g_idx.assign(reader.group_of().begin(), reader.group_of().end());
  to.scale_type = storage.scale_type;
  to.data = zero_bytes(to.n * row_bytes);
  to.scales = zero_bytes(to.n * scale_bytes);
  if (are_integers(codes))
    to.zero_points.assign(static_cast<std::size_t>(to.n * groups), storage.decoder->zero_code);
  return storage.fill_rows(context, [&](Range rows) {
    std::vector<u8> own = zero_bytes(to.k + 1);
    for (Index row = rows.begin; row < rows.end(); ++row) {
      reader.read(row,
                  {own.data(), reinterpret_cast<std::byte*>(&nth(to.scales, row * scale_bytes)),
                   are_integers(codes) ? &nth(to.zero_points, row * groups) : nullptr});
      for (Index i = 0; i < row_bytes; ++i) {
        nth(to.data, row * row_bytes + i) = static_cast<u8>(
            codes == CodeType::int4 ? nth(own, 2 * i) | nth(own, 2 * i + 1) << 4 : nth(own, i));
      }
    }
  });
}

Result<Weights> pack_codes(const PublishedWeights& from, CodeType codes, const Context& context) {
  TILEWRIGHT_TRY(
      tilewright::detail::check_type("scale_type", from.scale_type, detail::Kinds::floats));
  const Index groups =
      from.g_idx.empty() ? 1 : std::clamp<Index>(std::ranges::max(from.g_idx), 0, from.k) + 1;
  const Index stored = from.k > 0 ? from.n * groups : 0;
  const Index row_bytes = row_bytes_of(codes, from.k);
  if (std::ssize(from.g_idx) != from.k || std::ssize(from.data) != from.n * row_bytes ||
      std::ssize(from.scales) != stored * element_bytes(from.scale_type) ||
      std::ssize(from.zero_points) != (are_integers(codes) ? stored : 0)) {
    return invalid_value("the codes, scales, zero points and g_idx do not have the sizes of [",
                         from.n, ", ", from.k, "] of ", from.format);
  }
  if (from.activations == ActivationFormat::automatic ||
      (!are_integers(codes) && from.activations != ActivationFormat::floating))
    return invalid_value("activations is ", name_of(from.activations), "; ", from.format,
                         " cannot have that");
  const Result<detail::Grouping> grouping =
      detail::grouping_of(from.n, from.k, groups, 0, from.g_idx);
  TILEWRIGHT_TRY(grouping.status());

  const AnyArray scales(from.scales.data(), from.scale_type,
                        ArrayLayout(std::array{from.n, grouping->groups}));
  const auto read_codes = [&](Index row, u8* to) {
    const u8* const own = from.data.data() + row * row_bytes;
    for (Index k = 0; k < from.k; ++k)
      to[k] = static_cast<u8>(codes == CodeType::int4 ? own[k / 2] >> k % 2 * 4 & 15 : own[k]);
  };
  const auto zero_code = [&](Index row, Index group) -> Index {
    return nth(from.zero_points, row * groups + group);
  };
  const detail::Checkpoint source{codes, from.activations, from.n, *grouping, scales};
  return are_integers(codes) && stored > 0 ? source.pack(read_codes, zero_code, context)
                                           : source.pack(read_codes, std::nullopt, context);
}

}  // namespace

Result<PublishedWeights> unpack(const Weights& weights, const Context& context) {
  return tilewright::detail::catching_allocation([&]() -> Result<PublishedWeights> {
    PublishedWeights to{std::string(weights.format()), weights.n(), weights.k()};
    if (weights.quantized() == nullptr) {
      to.data = weights.visit([](const auto& packed) { return unpack_floats(packed); });
      return to;
    }
    const WeightStorage& storage = storage_of(*weights.quantized());
    to.activations = weights.quantized()->activations();
    if (const auto codes = code_type_of(to.format);
        codes && storage.decoder->get_codes != nullptr) {
      TILEWRIGHT_TRY(unpack_codes(storage, *codes, to, context));
      return to;
    }
    Result<std::vector<u8>> raw = detail::unpack_gguf(storage, context);
    TILEWRIGHT_TRY(raw.status());
    to.data = std::move(*raw);
    to.first_column = to.k > 0 ? storage.first_column() : 0;
    return to;
  });
}

Result<Weights> pack_published(const PublishedWeights& published, const Context& context) {
  const Index n = published.n;
  const Index k = published.k;
  const Index first = published.first_column;
  TILEWRIGHT_TRY(detail::check_weight_shape(n, k));
  if (const auto codes = code_type_of(published.format))
    return pack_codes(published, *codes, context);

  const Result<Index> known = detail::gguf_block_depth(published.format);
  const Index depth = known.ok() ? *known : 1;  // It may be a type of floats.
  if (first < 0 || first >= depth)
    return invalid_value("first_column is ", first, "; it must lie within a block of ", depth);
  Result<Weights> whole =
      pack_gguf(published.data, published.format, n, round_up(first + k, depth), context);
  if (whole.ok()) whole = whole->with_activations(published.activations);
  return !whole.ok() || whole->k() == k ? whole : whole->slice({0, n}, {first, k}, context);
}

}  // namespace tilewright::ops
