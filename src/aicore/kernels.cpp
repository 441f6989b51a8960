#include "kernels.hpp"

#include "tilewright/core/scope_exit.hpp"

namespace tilewright::ops::aicore::detail {

void require_sizes(std::initializer_list<std::pair<std::string_view, Index>> sizes) {
  constexpr Index largest = Index{1} << 24;
  for (const auto& [name, size] : sizes)
    require(size >= 0 && size <= largest, name, " is ", size, "; it must be from 0 to ", largest);
}

AnyOutput Placeholders::array(std::string_view name, DType dtype,
                              std::initializer_list<Index> shape) {
  const ArrayLayout layout(shape);
  auto bytes = static_cast<double>(element_bytes(dtype));
  for (const Index extent : shape) bytes *= static_cast<double>(extent);
  require(bytes <= 0x1p36, name, " has shape ", layout.shape_text(),
          "; it must fit in 64 GiB of GM");
  const Index address = std::exchange(next_, next_ + round_up(static_cast<Index>(bytes) + 1, 4096));
  return {reinterpret_cast<void*>(address), dtype, layout};  // NOLINT(*-no-int-to-ptr)
}

model::detail::Activations Placeholders::activations(const Types& types, Index batches, Index rows,
                                                     Index k) {
  const bool is_mx = types.weights.starts_with("mx");
  const bool has_small_weights = is_mx || types.weights.starts_with("fp8");
  const bool fits = types.dtype == DType::u8   ? is_mx
                    : types.dtype == DType::i8 ? !has_small_weights
                                               : has_small_weights;
  require(is_element(types.dtype) || (fits && types.dtype != DType::i32), "x is ",
          name_of(types.dtype), ", which weights of '", types.weights, "' cannot be multiplied by");
  const AnyArray values =
      array("x", types.dtype, {batches, rows, k / model::values_in(types.dtype)});
  if (is_element(types.dtype) || types.weights.empty()) return {values};
  return {values,
          is_mx ? array("x's scales", DType::u8, {k / model::mx_block, batches * rows}).transposed()
                : array("x's scales", DType::f32, {batches * rows, 1})};
}

ChipWeights Placeholders::weights(const Types& types, Index n, Index k, const Settings& settings) {
  struct Form {
    std::string_view name;
    DType codes;
    Index group;  // 0 stands for a whole row.
  };
  const std::array forms{Form{"", types.dtype, 0},
                         Form{"int8", DType::i8, 0},
                         Form{"int4", DType::u8, 128},
                         Form{"q8_0", DType::i8, 32},
                         Form{"q4_0", DType::u8, 32},
                         Form{"fp8_e4m3", DType::f8_e4m3, 0},
                         Form{"fp8_e5m2", DType::f8_e5m2, 0},
                         Form{"mxfp8", DType::f8_e4m3, 32},
                         Form{"mxfp4", DType::u8, 32}};
  const auto* const form = std::ranges::find(forms, types.weights, &Form::name);
  require(
      form != forms.end(), "weights is '", types.weights,
      "'; on a chip it must be one of int8, int4, q8_0, q4_0, fp8_e4m3, fp8_e5m2, mxfp8, mxfp4");
  if (form->group == 32)
    require_ok(tilewright::detail::check_whole_blocks(k, form->name, form->group));
  ChipWeights own{
      array("the weights", form->codes, {n, ceil_div(k, model::values_in(form->codes))}), k,
      settings.on_chip.layout_b};
  if (form->name.empty()) return own;
  own.group = form->group > 0 ? form->group : std::max<Index>(k, 1);
  own.scales = array("the scales", DType::f32, {ceil_div(k, own.group), n});
  if (form->name.starts_with("mx"))
    own.exponents = array("the scales", DType::u8, {k / own.group, n});
  own.rounds_activations = true;
  return own;
}

DType result_type(const Types& types) {
  const DType out = types.out_dtype.value_or(is_element(types.dtype) ? types.dtype : DType::f16);
  require_ok(tilewright::detail::check_type("out", out, tilewright::detail::Kinds::floats));
  return out;
}

void check_as_on_cpu(FunctionRef<Status()> call) {
  require_ok(tilewright::detail::check_not_recording());
  Graph never_replayed;
  tilewright::detail::recording = &never_replayed;
  const tilewright::detail::ScopeExit restore([] { tilewright::detail::recording = nullptr; });
  require_ok(call());
}

ChipWeights chip_weights(const WeightView& view, const Settings& settings) {
  ChipWeights own = value_of(model::weights_for_chip(view));
  if (settings.on_chip.layout_b) own.format = settings.on_chip.layout_b;
  return own;
}

Formula formula_of(const epilogue::Program& program) {
  require_ok(program.status());
  std::optional<Formula> formula = Formula::of(program);
  require(formula.has_value(), "the epilogue has a reduction; on a chip it must be element-wise");
  return std::move(*formula);
}

Settings without_arithmetic(Settings settings) {
  settings.on_chip.arithmetic = model::Arithmetic::skipped;
  return settings;
}

Result<Run> run_kernel(const Settings& settings, Index cards,
                       FunctionRef<void(Kernel&, Run&)> add) {
  return tilewright::detail::catching_refusal([&]() -> Result<Run> {
    const model::Chip chip =
        settings.on_chip.chip.value_or(value_of(model::find_chip(settings.chip)));
    const model::Options& given = settings.on_chip;
    for (const auto& [name, is_given] : {std::pair{"l0_tile", given.l0_tile.has_value()},
                                         {"layout_a", given.layout_a.has_value()},
                                         {"padding", given.padding.value_or(false)},
                                         {"stages", settings.choice.stages.has_value()},
                                         {"l0a_stages", given.l0a_stages.has_value()},
                                         {"l0b_stages", given.l0b_stages.has_value()},
                                         {"l0c_stages", given.l0c_stages.has_value()}})
      require(!is_given, name, " is for a product; a fused operator's buffers are arranged for it");
    const std::string_view pipeline = settings.choice.pipeline;
    require(pipeline == "auto" || pipeline == "small" || pipeline == "pingpong" ||
                pipeline == "preload",
            "pipeline is '", pipeline,
            "'; for a fused operator it must be auto, small, pingpong or preload");
    require_ok(swizzle_of(settings).check());

    model::Options options = given;
    if (settings.choice.block) options.l1_tile = settings.choice.block;
    if (!options.preload_stages && pipeline == "small") options.preload_stages = 0;
    if (!options.across_blocks) options.across_blocks = pipeline == "auto" || pipeline == "preload";
    Kernel kernel(chip, settings.choice.workers.value_or(chip.usual_cores), options, cards);
    Run run{.choice = {.pipeline = pipeline,
                       .schedule = "data_parallel",
                       .block = options.l1_tile,
                       .swizzle = swizzle_of(settings),
                       .workers = kernel.cores()}};
    run.tiling.buffering.shuffle_k = kernel.cube_tiling().shuffle_k;
    add(kernel, run);
    run.report = value_of(kernel.run());
    return run;
  });
}

}  // namespace tilewright::ops::aicore::detail
