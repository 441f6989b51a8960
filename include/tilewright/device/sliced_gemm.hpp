#pragma once

#include "tilewright/device/gemm_launch.hpp"
#include "tilewright/weights/view.hpp"

namespace tilewright::detail {

using TileSink = FunctionRef<void(const epilogue::Tile&)>;

/// The product of `a` with a part of a layer's weights.
struct Slice {
  const WeightView& weights;
  Range columns;  ///< The product's columns, which are rows of the weights.
  Range depth;
  AnyArray a;  ///< It is f32, or may be bf16 if the weights are.

  /// If packed weights begin within a panel, the columns before `sums` are overwritten too, back to
  /// the start of that panel.
  RowMajor<f32> sums;
  bool adds = false;

  /// Takes the finished tiles in place of `sums`, which then only give the shape.
  const TileSink* sink = nullptr;

  /// The weights of a second product, for a sink.
  const WeightView* second = nullptr;

  /// Whether the weights will have to come from beyond L2, however small this part of them is.
  bool far = false;
};

/// The epilogue that does with the sums what a Slice asks.
struct SliceEpilogue {
  bool adds;
  const TileSink* sink;
  int count;

  /// Whether the main loop may add each K step to the output itself, which saves a pass over it.
  bool adds_in_place;

  static Status status() { return {}; }
  int products() const { return count; }
  bool is_identity() const { return (!adds || adds_in_place) && sink == nullptr; }
  void for_each_operand(const auto& /*visitor*/) const {}

  template <class Target>
  void apply(const epilogue::Tile& finished, const Array<f32>& output) const {
    if (sink != nullptr) return (*sink)(finished);
    const RowMajor<f32> out = as_row_major(output.at(finished.place));
    tile::generate<Target>(
        out, [out, adds = adds, sums = finished.sums[0]](const auto& lanes) TILEWRIGHT_INLINE {
          return adds ? lanes.read(sums) + lanes.read(out) : lanes.read(sums);
        });
  }
};

/// Runs Slices as GEMMs within another operator's launch, each planned for its own shape. B is the
/// type of all the weights, or Quantized, or void for any. A call may name a narrower Kind, to
/// compile less: PackedWeights<T>, or Array<const T> for weights that are not packed.
template <class B, class Parts>
class SlicedGemm {
  using Quantization = block::detail::QuantizedSource;

 public:
  /// Records which job and weights the quantised copy of A was made for. Clear it when A changes.
  struct Prepared {
    const GemmJob* job = nullptr;
    Quantization weights;
  };

  /// Each slice is planned for `workers`.
  SlicedGemm(const GemmOptions& options, ActivationFormat activations, int workers)
      : options_(options), activations_(activations), workers_(workers) {}

  bool is_batch_invariant() const { return options_.context.resolved_batch_invariant(); }

  static Status check(std::string_view name, const WeightView& weights, const AnyArray& out,
                      ActivationFormat activations) {
    if (const auto* plain = std::get_if<AnyArray>(&weights.source_)) {
      TILEWRIGHT_TRY(check_array(name, *plain));
      if (plain->layout().rank() != 2)
        return invalid_value(name, " has shape ", plain->layout().shape_text(),
                             "; it must be a matrix");
      TILEWRIGHT_TRY(check_disjoint("out", out, name, *plain));
    }
    TILEWRIGHT_TRY(check_activations(name, weights, activations));
    const Quantization* quantized = weights.quantized();
    if (std::is_void_v<B> || (quantized != nullptr ? std::same_as<B, Quantized>
                                                   : with_element(*weights.dtype(), []<class T>(T) {
                                                       return std::same_as<B, T>;
                                                     })))
      return {};
    return refuse_type(name, weights);
  }

  /// Checks that the weights can be cut as the slice asks, and that the sums overlap no operand.
  Status check_slice(const Slice& slice) const {
    const WeightView& weights = slice.weights;
    if (weights.quantized() != nullptr)
      TILEWRIGHT_TRY(check_activations("b", weights, activations_));
    TILEWRIGHT_TRY(check_disjoint("the tile of sums", slice.sums, "a", slice.a));
    if (const auto* plain = std::get_if<AnyArray>(&weights.source_)) {
      TILEWRIGHT_TRY(check_type("b", plain->dtype(), Kinds::floats));
      return check_disjoint("the tile of sums", slice.sums, "b", *plain);
    }
    const Range depth = slice.depth;
    if (depth.size == weights.k()) return {};
    if (!can_cut_along_k(weights))
      return invalid_value("b is of an act-order checkpoint, and so must have all its rows");
    if (depth.begin % formats::unit_depth == 0 &&
        (depth.end() == weights.k() || depth.size % formats::unit_depth == 0))
      return {};
    return invalid_value("b has rows ", depth.begin, " to ", depth.end(),
                         " of packed weights; they can be cut only at multiples of 32");
  }

  /// Checks that packed weights begin at a panel, for sums that have no spare columns before them.
  static Status check_first_row(std::string_view name, const WeightView& weights) {
    if (columns_before(weights, {}) == 0) return {};
    return invalid_value(name, " begins at row ", weights.rows_.begin,
                         " of packed weights; it must begin at a multiple of 16");
  }

  /// Checks that the two weights can serve as one slice's two products.
  static Status check_pair(const WeightView& first, const WeightView& second) {
    if (first.source_.index() != second.source_.index() || first.format() != second.format()) {
      return invalid_type("the second w is ", second.format(), "; it must be ", first.format(),
                          " as the first is, and packed if that is");
    }
    if (first.quantized() == nullptr) return {};
    return check_alike(*first.quantized(), *second.quantized());
  }

  /// Returns false if the weights' columns are stored permuted, as an act-order checkpoint's are.
  static bool can_cut_along_k(const WeightView& weights) {
    return weights.quantized() == nullptr || weights.quantized()->order.empty();
  }

  static bool has_superblocks(const WeightView& weights) {
    return weights.quantized() != nullptr && weights.quantized()->decoder->has_superblocks;
  }

  static double bytes_per_weight(const WeightView& weights) {
    const Quantization* quantized = weights.quantized();
    if (quantized == nullptr) return real(element_bytes(*weights.dtype()));
    return real(quantized->weights.panel_bytes) /
           real(tile::panel_width * std::max<Index>(weights.k(), 1));
  }

  /// Plans a slice, and returns the bytes of memory that it needs. Call it for each before `run`.
  template <class Kind = B>
  Result<Index> plan(const Slice& slice) {
    std::optional<Result<Index>> bytes;
    with_call<Kind>(slice, [&]<class A, class T>(const auto& call) {
      const block::Workload work = workload_of(call, slice);
      const Status status = find(work) == nullptr ? add_plan<A, T>(work) : Status();
      bytes = status.ok() ? Result<Index>(find(work)->memory.bytes()) : status;
    });
    return bytes ? *bytes : refuse_type("b", slice.weights);
  }

  /// The narrowest type that any planned slice multiplies.
  DType multiplied() const {
    DType narrowest = DType::f32;
    for (const Planned& planned : plans_) {
      const DType own = planned.job.recipe.work.multiplied();
      if (element_bytes(own) < element_bytes(narrowest)) narrowest = own;
    }
    return narrowest;
  }

  /// Runs a slice. It returns false, and does nothing, if no slice of its shape has been planned.
  template <class Kind = B>
  bool run(const Slice& slice, const Workers& workers, std::byte* memory, Prepared& last) const {
    const Planned* found = nullptr;
    with_call<Kind>(slice, [&]<class A, class T, class Call>(const Call& call) {
      found = find(workload_of(call, slice));
      if (found == nullptr) return;
      const Planned& planned = *found;
      bool prepared = false;
      if constexpr (Call::quantized) {
        prepared = last.job == &planned.job && last.weights.run == call.b[0].run &&
                   share_activations(last.weights, call.b[0]);
        last = {&planned.job, call.b[0]};
      } else {
        last = {};  // This product's scratch memory overwrites the quantised copy of A.
      }
      const auto only = [&](Index /*group*/, FunctionRef<void(const Call&)> use) { use(call); };
      GemmLaunch<Parts, Call>({&planned.job, 1}, planned.memory, only, schedule::Auto::schedules,
                              pipeline_)
          .run_on(workers.first(planned.memory.workers()), memory, prepared);
    });
    return found != nullptr;
  }

  /// Returns how far `columns` begins past the start of its panel, or 0 for unpacked weights.
  static Index columns_before(const WeightView& weights, Range columns) {
    if (std::holds_alternative<AnyArray>(weights.source_)) return 0;
    return (weights.rows_.begin + columns.begin) % tile::panel_width;
  }

 private:
  template <class Kind, class... Kinds>
  static constexpr bool is_among = std::is_void_v<Kind> || (std::same_as<Kind, Kinds> || ...);

  static Status check_activations(std::string_view name, const WeightView& weights,
                                  ActivationFormat activations) {
    if (activations == ActivationFormat::automatic || activations == ActivationFormat::floating ||
        (weights.quantized() != nullptr && weights.quantized()->decoder->multiplies_bytes))
      return {};
    return invalid_value("activations is '", name_of(activations),
                         "'; it must be auto or float, as ", name, " is ", weights.format());
  }

  static Status refuse_type(std::string_view name, const WeightView& weights) {
    return invalid_type(name, " is ", weights.format(), "; it must be of the composition's type");
  }

  static block::Workload workload_of(const auto& call, const Slice& slice) {
    block::Workload work = call.workload();
    work.b_exceeds_l2 = slice.far;
    return work;
  }

  struct Planned {
    block::Workload work;
    GemmJob job;
    GemmMemory memory;

    Planned(const block::Workload& asked, const kernel::detail::GemmRecipe& recipe)
        : work(asked), job(recipe), memory({&job, 1}, recipe.workers()) {}
  };

  const Planned* find(const block::Workload& work) const {
    const auto found = std::ranges::find(plans_, work, &Planned::work);
    return found != plans_.end() ? &*found : nullptr;
  }

  template <class A, class T>
  Status add_plan(const block::Workload& work) {
    return with_pipelines(pipeline_, [&](Pipelines pipelines) -> Status {
      Result<PlanRequest> request =
          request_for<Parts, A, T>(work, options_, pipelines, schedule::Auto::schedules);
      TILEWRIGHT_TRY(request.status());
      request->most_workers = workers_;
      const auto recipe = request->recipe(plan_cache<typename Parts::Pipeline, schedule::Auto>());
      TILEWRIGHT_TRY(recipe.status());
      plans_.emplace_back(work, *recipe);
      return {};
    });
  }

  /// Calls `function<A, T>` with the GemmArguments of a slice.
  template <class Kind, class Function>
  void with_call(const Slice& slice, const Function& function) const {
    const WeightView& first = slice.weights;
    const Index lead = columns_before(first, slice.columns);
    const Array<f32> out = row_major(slice.sums.data() - lead, slice.sums.rows(),
                                     slice.columns.size + lead, slice.sums.row_stride());
    // A split block's pieces would each overwrite the output, and batch-invariant mode needs the
    // product to be summed on its own.
    const bool in_place =
        slice.adds && workers_ == 1 && options_.choice == Choice{} && !is_batch_invariant();
    const SliceEpilogue epilogue{slice.adds, slice.sink, slice.second != nullptr ? 2 : 1, in_place};

    const auto with = [&]<class A, class T>(const auto& cut) {
      const auto source = [&](const WeightView& view) {
        return cut(view, Range{view.rows_.begin + slice.columns.begin - lead, out.columns()});
      };
      block::detail::Products<decltype(source(first))> b{{source(first)}, epilogue.count};
      if (slice.second != nullptr) b.sources[1] = source(*slice.second);
      const auto operands = operands_of<A>(slice.a.as<A>(), b);
      using Call = GemmArguments<std::remove_const_t<decltype(operands)>, f32, SliceEpilogue>;
      function.template operator()<A, T>(Call{operands, out, epilogue});
    };
    if constexpr (is_among<Kind, Quantized>) {
      if (first.quantized() != nullptr) {
        return with.template operator()<f32, Quantized>([&](const WeightView& view, Range columns) {
          return cut(*view.quantized(), slice.depth, columns);
        });
      }
    }
    if (first.quantized() != nullptr) return;
    with_element(*first.dtype(), [&]<class T>(T) {
      [[maybe_unused]] const auto with_floats = [&](const auto& cut) {
        if constexpr (std::same_as<T, bf16>) {
          if (slice.a.dtype() == DType::bf16) return with.template operator()<bf16, T>(cut);
        }
        with.template operator()<f32, T>(cut);
      };
      if constexpr (is_among<Kind, T, Array<const T>, AnyArray>) {
        if (std::holds_alternative<AnyArray>(first.source_)) {
          return with_floats([&](const WeightView& view, Range columns) -> Array<const T> {
            return std::get<AnyArray>(view.source_).at<T>({{}, columns, slice.depth}).transposed();
          });
        }
      }
      if constexpr (is_among<Kind, T, PackedWeights<T>>) {
        using Packed = block::detail::PackedSource<T>;
        if (!std::holds_alternative<Packed>(first.source_)) return;
        with_floats([&](const WeightView& view, Range columns) {
          return Packed{std::get<Packed>(view.source_).at({{}, slice.depth, columns})};
        });
      }
    });
  }

  Quantization cut(Quantization source, Range depth, Range columns) const {
    if (activations_ != ActivationFormat::automatic) source.activations = activations_;
    if (depth.size != source.k) {
      source.k = depth.size;
      source.run = std::gcd(source.run, depth.begin);
      depth.size = round_up(depth.size, formats::unit_depth);
    } else {
      depth.size = source.weights.rows();
    }
    source.weights = source.weights.slice(depth, columns);
    return source;
  }

  GemmOptions options_;
  ActivationFormat activations_;
  int workers_;
  typename Parts::Pipeline pipeline_;
  std::vector<Planned> plans_;
};

}  // namespace tilewright::detail
