#pragma once

#include <filesystem>
#include <map>

#include "tilewright/device/launch_options.hpp"
#include "tilewright/ops/aicore_fused.hpp"

// Code for a device, written as PTO from the program that the model runs. It is in the library
// tilewright::aicore. docs/aicore_emit.md says how far such code has been tried.

namespace tilewright {
namespace aicore {

/// One of a kernel's pointers to GM.
struct DeviceArray {
  std::string name;
  DType dtype;
  Format format;
  Index bytes;
  bool is_written;

  /// If this is set, the array lies so many bytes into the workspace. Otherwise it is the caller's.
  std::optional<Index> workspace_offset{};

  /// The host must copy these numbers, if there are any, to the array's place in the workspace.
  std::vector<f32> contents{};
};

/// All that the host must know to launch a kernel for one shape.
struct DeviceLaunch {
  Index cores = 0;  ///< This counts cube cores.
  std::vector<Index> tiling{};
  Index workspace_bytes = 0;          ///< The workspace need not be cleared.
  std::vector<DeviceArray> arrays{};  ///< In the order of the kernel's parameters.
  double microseconds = 0;            ///< The modelled time of the emitted program.
};

/// The sizes that a kernel takes from its tiling data.
struct Sizes {
  GemmShape shape;
  Index batches = 1;
  Index cores = 1;
};

/// One call of a Gemm or a tile program that is recorded, and not computed.
class Recording : public Sizes {
 public:
  Recording(const Sizes& sizes, std::optional<GemmShape> tile, Options on_chip)
      : Sizes(sizes), tile_(tile), on_chip_(std::move(on_chip)) {}

  /// The Gemm must be run with these, while this lives.
  GemmOptions options() const {
    return {.choice = {.block = tile_, .workers = cores}, .on_chip = &on_chip_};
  }

  /// A tile program must be launched with these, while this lives.
  LaunchOptions launch_options() const { return {.workers = cores, .on_chip = &on_chip_}; }

  /// Returns a matrix that has addresses of its own, but no memory.
  template <class T>
  RowMajor<T> matrix(Index rows, Index columns) {
    next_ += Index{1} << 44;
    return row_major(std::bit_cast<T*>(next_), rows, columns);
  }

  /// Likewise returns a contiguous array for a tile program. It is the kernel's parameter `name`.
  template <class T>
  Array<T> array(std::string name, std::initializer_list<Index> shape) {
    const Array<T> own(matrix<T>(1, 1).data(), ArrayLayout(shape));
    on_chip_.names.emplace_back(std::move(name), own);
    return own;
  }

 private:
  std::optional<GemmShape> tile_;
  Options on_chip_;
  Index next_ = Index{1} << 52;
};

/// A kernel in PTO, and the function that makes its tiling data. Copies share both.
class DeviceKernel {
 public:
  /// Runs one Gemm or one tile program on a chip. A Gemm's pipeline and schedule must not be left
  /// open.
  using Record = std::function<Status(Recording&)>;

  /// Records many shapes of a few times `tile`, which is a Gemm's L1 tile, and writes the loops
  /// that they all follow. It keeps `record`, and whatever that borrows. If `tiling` refuses a
  /// shape, emit again with that shape in `also`.
  static Result<DeviceKernel> emit(std::string_view name, GemmShape tile, Record record,
                                   const Options& on_chip = {}, std::span<const Sizes> also = {});

  /// Records only the given shapes. A tile program's buffers are as large as those need.
  static Result<DeviceKernel> emit(std::string_view name, std::span<const Sizes> examples,
                                   Record record, const Options& on_chip = {});

  const std::string& name() const;
  const std::string& text() const;

  /// Returns the source, for CANN's compiler, of `launch_NAME`. That takes the cores, a stream, and
  /// the device's addresses of the `arrays` and of the tiling data.
  std::string launcher() const;

  /// This changes with the text. Tiling data suits only the text that it was made for.
  std::uint64_t fingerprint() const;

  /// Records and checks the program, and encodes what the kernel's text leaves open. It takes about
  /// as long as it would to simulate all of it, so keep the result for later launches.
  Result<DeviceLaunch> tiling(const Sizes& sizes) const;

 private:
  struct Parts;

  explicit DeviceKernel(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace aicore

namespace ops::aicore {

using tilewright::aicore::DeviceKernel;
using tilewright::aicore::DeviceLaunch;

namespace detail {
struct FixedProduct;
struct FixedAttention;
}  // namespace detail

/// A ready operator as code for a device. All its arrays are contiguous.
class DeviceOperator {
 public:
  /// Copies the caller's arrays and any `contents` to the device, launches the kernel, and copies
  /// the arrays back.
  using Launcher =
      FunctionRef<Status(const DeviceLaunch&, std::span<const std::span<std::byte>> arrays)>;

  const DeviceKernel& kernel() const { return kernel_; }

  /// What `simulate` would have chosen for the shape that it was emitted for. It has no report.
  const Run& choices() const { return choices_; }

  /// Returns the kernel and the host's side, by their files' names.
  const std::map<std::string, std::string>& files() const { return files_; }

  /// Makes the folder, and writes the files. It replaces only unchanged files of its own.
  Status write(const std::filesystem::path& folder) const;

 protected:
  DeviceOperator(DeviceKernel kernel, Run choices, std::map<std::string, std::string> files)
      : kernel_(std::move(kernel)), choices_(std::move(choices)), files_(std::move(files)) {}

 private:
  DeviceKernel kernel_;
  Run choices_;
  std::map<std::string, std::string> files_;
};

/// Its arrays are `a`, `b`, `out`, and the epilogue's `array_1` and so on.
class DeviceProduct : public DeviceOperator {
 public:
  Result<DeviceLaunch> tiling(GemmShape shape, Index batches = 1) const;

  /// Runs the kernel on random arrays, and compares its results with the model's. Returns the
  /// largest difference, relative to the largest result; or an error if rounding cannot explain it.
  Result<double> check(GemmShape shape, Index batches, Launcher launch) const;

 private:
  friend Result<DeviceProduct> emit(const Problem& problem, const Settings& settings);

  DeviceProduct(const std::shared_ptr<const detail::FixedProduct>& product,
                const DeviceKernel& kernel);

  std::shared_ptr<const detail::FixedProduct> product_;
};

/// Emits the kernel that `simulate` would run. It borrows nothing. An array of the epilogue keeps
/// each extent of 1, and its others follow the output's.
Result<DeviceProduct> emit(const Problem& problem, const Settings& settings = {});

/// Its arrays are `query`, `key`, `value` and `out`, each [batch, heads, tokens, size].
class DeviceAttention : public DeviceOperator {
 public:
  Result<DeviceLaunch> tiling(Index queries, Index keys, Index batch = 1) const;

  /// As DeviceProduct's.
  Result<double> check(Index queries, Index keys, Index batch, Launcher launch) const;

 private:
  friend Result<DeviceAttention> emit(const AttentionProblem& problem, const Settings& settings);

  DeviceAttention(const std::shared_ptr<const detail::FixedAttention>& attention,
                  const DeviceKernel& kernel);

  std::shared_ptr<const detail::FixedAttention> attention_;
};

/// Likewise emits attention, for any batch and any number of keys. A kernel for decoding takes only
/// a few queries, and one for prompts takes any number. The heads and their sizes are fixed.
Result<DeviceAttention> emit(const AttentionProblem& problem, const Settings& settings = {});

}  // namespace ops::aicore
}  // namespace tilewright
