#pragma once

#include "tilewright/device/gemm_launch.hpp"
#include "tilewright/device/weight_view.hpp"

namespace tilewright::detail {

using TileSink = FunctionRef<void(const epilogue::Tile&)>;

/// The product of `a` with a part of a layer's weights.
struct Slice {
  const WeightView& weights;
  Range columns;  ///< Of the product, and so rows of the weights.
  Range depth;
  AnyArray a;  ///< Of f32; or of bf16, if the weights are.

  /// If packed weights begin within a panel, the columns before it back to the panel's start are
  /// overwritten too.
  RowMajor<f32> sums;
  bool adds = false;

  /// Takes the finished tiles in place of `sums`, which then only give the shape.
  const TileSink* sink = nullptr;

  /// The weights of a second product, for a sink.
  const WeightView* second = nullptr;
};

/// The epilogue that does with the sums what a Slice asks.
struct SliceEpilogue {
  bool adds;
  const TileSink* sink;
  int count;

  static Status status() { return {}; }
  int products() const { return count; }
  bool is_identity() const { return !adds && sink == nullptr; }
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
/// type of all the weights, or Quantized, or void for any.
template <class B, class Parts>
class SlicedGemm {
  using Quantization = block::detail::QuantizedSource;

 public:
  /// What the copy of A as bytes in some memory was last made for. Clear it when A changes.
  struct Prepared {
    const Job* job = nullptr;
    Quantization weights;
  };

  /// Each slice is planned for `workers`, and for weights that are `far` from L2.
  SlicedGemm(const GemmOptions& options, ActivationFormat activations, int workers, bool far)
      : options_(options), activations_(activations), workers_(workers), far_(far) {}

  static Status check(std::string_view name, const WeightView& weights, const AnyArray& out,
                      ActivationFormat activations) {
    if (const auto* plain = std::get_if<AnyArray>(&weights.source_)) {
      TILEWRIGHT_TRY(check_array(name, *plain));
      if (plain->layout().rank() != 2)
        return invalid_value(name, " has shape ", plain->layout().shape_text(),
                             "; it must be a matrix");
      TILEWRIGHT_TRY(check_apart("out", out, name, *plain));
    }
    const Quantization* quantized = weights.quantized();
    if (activations != ActivationFormat::automatic && activations != ActivationFormat::floating &&
        (quantized == nullptr || !quantized->decoder->multiplies_bytes)) {
      return invalid_value("activations is '", name_of(activations),
                           "'; it must be auto or float, as ", name, " is ", weights.format());
    }
    if (quantized != nullptr ? takes<Quantized>
                             : with_element(*weights.dtype(), []<class T>(T) { return takes<T>; }))
      return {};
    return invalid_type(name, " is ", weights.format(), "; it must be of the composition's type");
  }

  /// For sums that have no room before them.
  static Status check_first_row(std::string_view name, const WeightView& weights) {
    if (lead_of(weights, {}) == 0) return {};
    return invalid_value(name, " begins at row ", weights.rows_.begin,
                         " of packed weights; it must begin at a multiple of 16");
  }

  /// Whether they can be the weights of one slice's two products.
  static Status check_pair(const WeightView& first, const WeightView& second) {
    if (first.source_.index() != second.source_.index() || first.format() != second.format()) {
      return invalid_type("the second w is ", second.format(), "; it must be ", first.format(),
                          " as the first is, and packed if that is");
    }
    if (first.quantized() == nullptr) return {};
    return check_alike(*first.quantized(), *second.quantized());
  }

  /// Not if its columns are stored in another order, as an act-order checkpoint's are.
  static bool can_cut_along_k(const WeightView& weights) {
    return weights.quantized() == nullptr || weights.quantized()->order.empty();
  }

  static double bytes_a_weight(const WeightView& weights) {
    const Quantization* quantized = weights.quantized();
    if (quantized == nullptr) return real(element_bytes(*weights.dtype()));
    return real(quantized->weights.panel_bytes) /
           real(tile::panel_width * std::max<Index>(weights.k(), 1));
  }

  /// Call it for every slice before `run`. It gives the bytes of memory that this one needs.
  Result<Index> plan(const Slice& slice) {
    Result<Index> bytes = 0;
    with_call(slice, [&]<class A, class T>(const auto& call) {
      const block::Workload work = call.workload();
      const Status status = find(work) == nullptr ? add_plan<A, T>(work) : Status();
      bytes = status.ok() ? Result<Index>(find(work)->memory.bytes()) : status;
    });
    return bytes;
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

  void run(const Slice& slice, const Workers& workers, std::byte* memory, Prepared& last) const {
    with_call(slice, [&]<class A, class T, class Call>(const Call& call) {
      const Planned& planned = *find(call.workload());
      bool prepared = false;
      if constexpr (Call::quantized) {
        prepared = last.job == &planned.job && last.weights.run == call.b[0].run &&
                   want_the_same_a(last.weights, call.b[0]);
        last = {&planned.job, call.b[0]};
      } else {
        last = {};  // Its scratch is where the bytes were.
      }
      const auto only = [&](Index /*group*/, FunctionRef<void(const Call&)> use) { use(call); };
      Launch<Parts, Call>({&planned.job, 1}, planned.memory, only, schedule::Auto::schedules,
                          pipeline_)
          .run_on(workers.first(planned.memory.workers()), memory, prepared);
    });
  }

 private:
  template <class T>
  static constexpr bool takes = std::is_void_v<B> || std::same_as<B, T>;

  struct Planned {
    block::Workload work;
    Job job;
    LaunchMemory memory;

    Planned(const block::Workload& asked, const kernel::detail::GemmRecipe& recipe)
        : work(asked), job{recipe}, memory({&job, 1}, recipe.workers()) {}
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
      request->work.b_is_far = far_;
      request->most_workers = workers_;
      const auto recipe = request->recipe(plan_cache<typename Parts::Pipeline, schedule::Auto>());
      TILEWRIGHT_TRY(recipe.status());
      plans_.emplace_back(work, *recipe);
      return {};
    });
  }

  /// Packed weights are read from the start of a panel.
  static Index lead_of(const WeightView& weights, Range columns) {
    if (std::holds_alternative<AnyArray>(weights.source_)) return 0;
    return (weights.rows_.begin + columns.begin) % tile::panel_width;
  }

  /// Calls `function<A, T>` with the GemmArguments of a slice.
  template <class Function>
  void with_call(const Slice& slice, const Function& function) const {
    const WeightView& first = slice.weights;
    const Index lead = lead_of(first, slice.columns);
    const Array<f32> out = row_major(slice.sums.data() - lead, slice.sums.rows(),
                                     slice.columns.size + lead, slice.sums.row_stride());
    const SliceEpilogue epilogue{slice.adds, slice.sink, slice.second != nullptr ? 2 : 1};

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
    if constexpr (takes<Quantized>) {
      if (first.quantized() != nullptr) {
        return with.template operator()<f32, Quantized>([&](const WeightView& view, Range columns) {
          return cut(*view.quantized(), slice.depth, columns);
        });
      }
    }
    with_element(*first.dtype(), [&]<class T>(T) {
      const auto with_floats = [&](const auto& cut) {
        if constexpr (std::same_as<T, bf16>) {
          if (slice.a.dtype() == DType::bf16) return with.template operator()<bf16, T>(cut);
        }
        with.template operator()<f32, T>(cut);
      };
      if constexpr (takes<T>) {
        if (std::holds_alternative<AnyArray>(first.source_)) {
          return with_floats([&](const WeightView& view, Range columns) -> Array<const T> {
            return std::get<AnyArray>(view.source_).at<T>({{}, columns, slice.depth}).transposed();
          });
        }
        using Packed = block::detail::PackedSource<T>;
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
  bool far_;
  typename Parts::Pipeline pipeline_;
  std::vector<Planned> plans_;
};

}  // namespace tilewright::detail
