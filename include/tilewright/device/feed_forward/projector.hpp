#pragma once

#include "tilewright/block/feed_forward_loop.hpp"
#include "tilewright/device/feed_forward/weights.hpp"
#include "tilewright/device/fused_choice.hpp"
#include "tilewright/device/launch.hpp"

namespace tilewright {

/// How an Ffn or a Moe runs.
struct FeedForwardSettings {
  Context context{};
  FusedChoice choice{};

  /// For quantised weights. With int8 or int4, all must be of integers.
  ActivationFormat activations = ActivationFormat::automatic;
};

namespace detail {

/// The epilogue that leaves the sums in the output, or adds them to it.
struct SetOrAdd {
  bool adds;

  static Status status() { return {}; }
  static int products() { return 1; }
  bool is_identity() const { return !adds; }
  void for_each_operand(const auto& /*visitor*/) const {}

  template <class Target>
  void apply(const epilogue::Tile& finished, const Array<f32>& output) const {
    const RowMajor<f32> out = as_row_major(output.at(finished.place));
    tile::generate<Target>(
        out, [out, adds = adds, sums = finished.sums[0]](const auto& lanes) TILEWRIGHT_INLINE {
          return adds ? lanes.read(sums) + lanes.read(out) : lanes.read(sums);
        });
  }
};

/// Does the feed-forward loop's projections as GEMMs, each planned for its own shape. B is the type
/// of all the weights, or Quantized, or void for any.
template <class B, class Parts>
class Projector {
  using Projection = block::detail::Projection;
  using Role = block::detail::Role;
  using Quantization = block::detail::QuantizedSource;

 public:
  /// What one worker's copy of the tokens as bytes was last made for.
  struct Prepared {
    const Job* job = nullptr;
    Quantization weights;
  };

  /// Each projection is planned for `workers`, and for weights that are `far` from L2.
  Projector(const FeedForwardSettings& options, int workers, bool far)
      : options_(options), workers_(workers), far_(far) {}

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

  /// Down's sums have no room before them.
  static Status check_first_row(const WeightView& down) {
    if (down.rows_.begin % tile::panel_width == 0 || std::holds_alternative<AnyArray>(down.source_))
      return {};
    return invalid_value("down begins at row ", down.rows_.begin,
                         " of packed weights; it must begin at a multiple of 16");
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

  /// Call it for every projection, before `bytes` and `run`.
  Status plan(const FeedForwardWeights& weights, const Projection& part) {
    Status status;
    with_call(weights, part, [&]<class A, class T>(const auto& call) {
      const block::Workload work = call.workload();
      if (find(work) == nullptr) status = add_plan<A, T>(work);
      if (!status.ok()) return;
      Index& bytes = part.role == Role::down ? down_bytes_ : up_bytes_;
      bytes = std::max(bytes, find(work)->memory.bytes());
    });
    return status;
  }

  /// Down has memory of its own, so that the tokens' bytes last from tile to tile.
  Index bytes() const { return up_bytes_ + down_bytes_; }

  void run(const FeedForwardWeights& weights, const Projection& part, const Workers& workers,
           std::byte* memory, Prepared& last) const {
    with_call(weights, part, [&]<class A, class T, class Call>(const Call& call) {
      const Planned& planned = *find(call.workload());
      bool prepared = false;
      if constexpr (Call::quantized) {
        if (part.role != Role::down) {
          prepared = last.job == &planned.job && last.weights.run == call.b[0].run &&
                     want_the_same_a(last.weights, call.b[0]);
          last = {&planned.job, call.b[0]};
        }
      } else if (part.role != Role::down) {
        last = {};  // Its scratch is where the bytes were.
      }
      const auto only = [&](Index /*group*/, FunctionRef<void(const Call&)> use) { use(call); };
      Launch<Parts, Call>({&planned.job, 1}, planned.memory, only, schedule::Auto::schedules,
                          pipeline_)
          .run_on({workers.executor, planned.memory.workers(), workers.timelines},
                  memory + (part.role == Role::down ? up_bytes_ : 0), prepared);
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
      Result<PlanRequest> request = request_for<Parts, A, T>(work, {.context = options_.context},
                                                             pipelines, schedule::Auto::schedules);
      TILEWRIGHT_TRY(request.status());
      request->work.b_is_far = far_;
      request->most_workers = workers_;
      const auto recipe = request->recipe(plan_cache<typename Parts::Pipeline, schedule::Auto>());
      TILEWRIGHT_TRY(recipe.status());
      plans_.emplace_back(work, *recipe);
      return {};
    });
  }

  /// Calls `function<A, T>` with the GemmArguments of a projection.
  template <class Function>
  void with_call(const FeedForwardWeights& weights, const Projection& part,
                 const Function& function) const {
    const bool down = part.role == Role::down;
    const WeightView& view = down                    ? weights.down
                             : part.role == Role::up ? weights.up
                                                     : *weights.gate;
    const Range depth = down ? part.inner : Range{0, view.k()};
    const Range wanted = down ? view.rows_ : view.rows_.part(part.inner.begin, part.inner.size);

    // Packed weights are read from the start of a panel.
    const auto* plain = std::get_if<AnyArray>(&view.source_);
    const Index lead = plain != nullptr ? 0 : wanted.begin % tile::panel_width;
    const Range columns{wanted.begin - lead, wanted.size + lead};
    const Array<f32> out =
        row_major(part.sums.data() - lead, part.sums.rows(), columns.size, part.sums.row_stride());

    const SetOrAdd epilogue{part.adds};
    const auto with = [&]<class A, class T>(const auto& b) {
      const auto operands = operands_of<A>(
          part.a.as<A>(), block::detail::Products<std::remove_cvref_t<decltype(b)>>{{b}});
      using Call = GemmArguments<std::remove_const_t<decltype(operands)>, f32, SetOrAdd>;
      function.template operator()<A, T>(Call{operands, out, epilogue});
    };
    if constexpr (takes<Quantized>) {
      if (view.quantized() != nullptr)
        return with.template operator()<f32, Quantized>(cut(*view.quantized(), depth, columns));
    }
    with_element(*view.dtype(), [&]<class T>(T) {
      const auto with_floats = [&](const auto& b) {
        if constexpr (std::same_as<T, bf16>) {
          if (part.a.dtype() == DType::bf16) return with.template operator()<bf16, T>(b);
        }
        with.template operator()<f32, T>(b);
      };
      if constexpr (takes<T>) {
        using Packed = block::detail::PackedSource<T>;
        if (plain != nullptr)
          return with_floats(Array<const T>(plain->at<T>({{}, columns, depth}).transposed()));
        with_floats(Packed{std::get<Packed>(view.source_).at({{}, depth, columns})});
      }
    });
  }

  Quantization cut(Quantization source, Range depth, Range columns) const {
    if (options_.activations != ActivationFormat::automatic)
      source.activations = options_.activations;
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

  const FeedForwardSettings& options_;
  int workers_;
  bool far_;
  typename Parts::Pipeline pipeline_;
  std::vector<Planned> plans_;
  Index up_bytes_ = 0;
  Index down_bytes_ = 0;
};

}  // namespace detail
}  // namespace tilewright
