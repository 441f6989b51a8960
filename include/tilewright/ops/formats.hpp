#pragma once

#include "tilewright/ops/weights.hpp"

// Quantising weights, and loading quantised checkpoints. A loader preserves every value exactly,
// and keeps no reference to the arrays. docs/quantisation.md has the layouts.
//
// A group size of 0 is inferred from the scales' shape, as a power of two or a divisor of K. If
// those two differ, the size must be given.

namespace tilewright::ops {

/// `weight` is [N, K] and finite. `format` is int8, int4, fp8 (which is fp8_e4m3), fp8_e5m2, mxfp4,
/// mxfp8, q8_0 or q4_0. The first four take a `group_size`: by default 128 for int4, else a whole
/// row.
Result<Weights> quantize(const AnyArray& weight, std::string_view format, Index group_size = 0,
                         const Context& context = {});

/// Packs the bytes of an [n, k] tensor from a GGUF file. `type` is a name such as "Q4_K".
Result<Weights> pack_gguf(std::span<const u8> raw, std::string_view type, Index n, Index k,
                          const Context& context = {});

/// Whether it is a format of `quantize`, or a type of `pack_gguf` other than floats.
bool is_quantized_format(std::string_view name);

/// [n, k] weights of such a format, to plan for and to time. Their values are all alike.
Result<Weights> sample_weights(std::string_view format, Index n, Index k,
                               const Context& context = {});

/// One scale, or one for each row, or a matrix with one for each block of the weights.
struct BlockScales {
  AnyArray scales;
  std::optional<AnyArray> zero_points{};  ///< One, or as many as the scales.

  /// A block's size. If it is not given, it is 128×128 or a group of one row.
  Index block_rows = 0;
  Index block_columns = 0;
};

/// (weight - zero point) × scale, for an [N, K] `weight` of i8 or u8.
Result<Weights> pack_int8(const AnyArray& weight, const BlockScales& scales,
                          const Context& context = {});

/// weight × scale, for an [N, K] `weight` of f8_e4m3 or f8_e5m2.
Result<Weights> pack_fp8(const AnyArray& weight, const BlockScales& scales,
                         const Context& context = {});

/// OCP microscaling. `exponents` are [N, K / 32] of u8. `elements` are [N, K] 8-bit floats, or
/// [N, K / 2] of u8 with two e2m1 floats in each, the first in the low half.
Result<Weights> pack_mx(const AnyArray& elements, const AnyArray& exponents,
                        const Context& context = {});

/// As in the checkpoints, where P = 32 / bits codes share an i32.
struct GptqTensors {
  AnyArray qweight;                ///< [K / P, N]
  AnyArray qzeros;                 ///< [groups, N / P]
  AnyArray scales;                 ///< [groups, N]
  std::span<const Index> g_idx{};  ///< Each column's group, unless they are in order.
  Index bits = 4;
  Index group_size = 0;

  /// "gptq" subtracts one from every code in a word of zero points, with borrows, as GPTQModel
  /// does. "gptq_v2" stores them unchanged.
  std::string_view checkpoint_format = "gptq";
};

Result<Weights> pack_gptq(const GptqTensors& tensors, const Context& context = {});

/// AWQ's 4-bit "GEMM" layout.
struct AwqTensors {
  AnyArray qweight;  ///< [K, N / 8]
  AnyArray qzeros;   ///< [groups, N / 8]
  AnyArray scales;   ///< [groups, N]
  Index group_size = 0;
};

Result<Weights> pack_awq(const AwqTensors& tensors, const Context& context = {});

/// compressed-tensors' integer formats.
struct CompressedTensors {
  AnyArray weight;  ///< [N, K / P] of i32 if it is packed, or else [N, K] of i8.
  AnyArray scale;   ///< [N, groups], or one.
  Index n = 0;
  Index k = 0;
  std::optional<AnyArray> zero_point{};  ///< [N / P, groups] of i32, or as the scales of i8.
  std::span<const Index> g_idx{};
  Index bits = 0;  ///< 4 or 8. If it is 0, it follows from the shapes.
  Index group_size = 0;
};

Result<Weights> pack_compressed_tensors(const CompressedTensors& tensors,
                                        const Context& context = {});

/// Weights in their format's published layout, which unlike the packed one never changes.
struct PublishedWeights {
  std::string format;  ///< As `Weights::format` gives it.
  Index n = 0;
  Index k = 0;

  /// Row after row, of floats, of GGUF's blocks, or else of codes. Integer codes count from 0. Two
  /// of 4 bits share a byte, the first in the low half, and each row begins at a byte.
  std::vector<u8> data{};

  /// For GGUF's blocks: where the first column lies in the first block, which a slice may have cut.
  Index first_column = 0;

  // The rest is for codes.

  std::vector<Index> g_idx{};  ///< Each column's group.
  DType scale_type = DType::f32;
  std::vector<u8> scales{};       ///< [N, groups] of `scale_type`.
  std::vector<u8> zero_points{};  ///< [N, groups] of codes, if those are integers.
  ActivationFormat activations = ActivationFormat::automatic;  ///< What "auto" stands for.
};

/// The inverse of packing. It fails for a format of your own.
Result<PublishedWeights> unpack(const Weights& weights, const Context& context = {});

Result<Weights> pack_published(const PublishedWeights& published, const Context& context = {});

namespace detail {

/// Infers the group size from `k` columns and their number of groups.
Result<Index> implied_group_size(Index k, Index groups);

}  // namespace detail

/// [..., groups] for an x of [..., K], as a contiguous layout.
Result<ArrayLayout> activation_scales_shape(const ArrayLayout& x, Index group_size);

/// Quantises `x`, which is [..., K], for QuantizedActivations: `values` of i8 in x's shape, and
/// `scales` of [..., groups]. A `group_size` of 0 or -1 is a whole row.
Status quantize_activations(const AnyArray& x, ActivationFormat format, Index group_size,
                            const Array<i8>& values, const Array<f32>& scales,
                            const Context& context = {});

}  // namespace tilewright::ops
