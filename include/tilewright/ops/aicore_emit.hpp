#pragma once

#include <filesystem>
#include <map>

#include "tilewright/ops/aicore.hpp"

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
};

/// All that the host must know to launch a kernel for one shape.
struct DeviceLaunch {
  Index cores = 0;  ///< This counts cube cores.
  std::vector<Index> tiling{};
  Index workspace_bytes = 0;          ///< The workspace need not be cleared.
  std::vector<DeviceArray> arrays{};  ///< In the order of the kernel's parameters.
};

/// The sizes that a kernel takes from its tiling data.
struct Sizes {
  GemmShape shape;
  Index batches = 1;
  Index cores = 1;
};

/// One call of a product that is recorded, and not computed.
class Recording : public Sizes {
 public:
  Recording(const Sizes& sizes, GemmShape tile, Options on_chip)
      : Sizes(sizes), tile_(tile), on_chip_(std::move(on_chip)) {}

  /// The Gemm must be run with these, while this lives.
  GemmOptions options() const {
    return {.choice = {.block = tile_, .workers = cores}, .on_chip = &on_chip_};
  }

  /// Returns a matrix that has addresses of its own, but no memory.
  template <class T>
  RowMajor<T> matrix(Index rows, Index columns) {
    next_ += Index{1} << 44;
    return row_major(std::bit_cast<T*>(next_), rows, columns);
  }

 private:
  GemmShape tile_;
  Options on_chip_;
  Index next_ = Index{1} << 52;
};

/// A kernel in PTO, and the function that makes its tiling data. Copies share both.
class DeviceKernel {
 public:
  /// Runs one Gemm on a chip. Its pipeline and its schedule must not be left open.
  using Record = std::function<Status(Recording&)>;

  /// Records products of many small shapes with the L1 tile `tile`, and writes the loops that they
  /// all follow. It keeps `record`, and whatever that borrows. If `tiling` refuses a shape, emit
  /// again with that shape in `also`.
  static Result<DeviceKernel> emit(std::string_view name, GemmShape tile, Record record,
                                   const Options& on_chip = {}, std::span<const Sizes> also = {});

  const std::string& text() const;

  /// Returns the source, for CANN's compiler, of `launch_NAME`. That takes the cores, a stream, and
  /// the device's addresses of the `arrays` and of the tiling data.
  std::string launcher() const;

  /// This changes with the text. Tiling data suits only the text that it was made for.
  std::uint64_t fingerprint() const;

  /// Records and checks the product, and encodes what the kernel's text leaves open. It takes about
  /// as long as it would to simulate all of the product, so keep the result for later launches.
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
}

/// A ready product as code for a device. Its arrays are `a`, `b`, `out`, and the epilogue's
/// `array_1` and so on. All are contiguous.
class DeviceProduct {
 public:
  /// Copies the arrays to the device, launches the kernel, and copies them back.
  using Launcher =
      FunctionRef<Status(const DeviceLaunch&, std::span<const std::span<std::byte>> arrays)>;

  const DeviceKernel& kernel() const { return kernel_; }

  /// What `simulate` would have chosen for the shape that it was emitted for. It has no report.
  const Run& choices() const;

  Result<DeviceLaunch> tiling(GemmShape shape, Index batches = 1) const;

  /// Runs the kernel on random arrays, and compares its results with the model's. Returns the
  /// largest difference, relative to the largest result; or an error if rounding cannot explain it.
  Result<double> check(GemmShape shape, Index batches, Launcher launch) const;

  /// Returns the kernel and the host's side, by their files' names.
  std::map<std::string, std::string> files() const;

  /// Makes the folder, and writes the files. It replaces only unchanged files of its own.
  Status write(const std::filesystem::path& folder) const;

 private:
  friend Result<DeviceProduct> emit(const Problem& problem, const Settings& settings);

  DeviceProduct(std::shared_ptr<const detail::FixedProduct> product, DeviceKernel kernel)
      : product_(std::move(product)), kernel_(std::move(kernel)) {}

  std::shared_ptr<const detail::FixedProduct> product_;
  DeviceKernel kernel_;
};

/// Emits the kernel that `simulate` would run. It borrows nothing. An array of the epilogue keeps
/// each extent of 1, and its others follow the output's.
Result<DeviceProduct> emit(const Problem& problem, const Settings& settings = {});

}  // namespace ops::aicore
}  // namespace tilewright
