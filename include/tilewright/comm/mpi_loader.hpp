#pragma once

// This file finds the process's MPI library at run time, and identifies its ABI.

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tilewright/core/status.hpp"

namespace tilewright::comm::detail {

/// A family of MPI libraries that can talk to the same launchers.
enum class MpiFamily : std::uint8_t { open_mpi, mpich };

/// A library's binary interface: the types of its handles and the values of its constants.
enum class MpiAbi : std::uint8_t { open_mpi, mpich, standard };

/// A shared object that implements MPI. It is never unloaded. This class calls only functions that
/// take no handles and may precede MPI_Init, so it is safe with any ABI.
class MpiObject {
 public:
  /// Returns the library that the process has loaded, under any name and in any scope. If there are
  /// several, it prefers the first that has been initialised.
  static std::optional<MpiObject> loaded() {
    std::optional<MpiObject> first;
    for (const std::string& file : loaded_files()) {
      void* const scope = dlopen(file.empty() ? nullptr : file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
      if (scope == nullptr) continue;
      std::optional<MpiObject> object = reached_from(scope);
      dlclose(scope);
      if (object && object->is_initialized()) return object;
      if (!first) first = std::move(object);
    }
    return first;
  }

  /// Returns the library that is already loaded, or else loads one of this family.
  static Result<MpiObject> load(MpiFamily family) {
    if (std::optional<MpiObject> object = loaded()) return *object;
    const bool open_mpi = family == MpiFamily::open_mpi;
    const auto files = open_mpi ? std::vector{"libmpi.so.40", "libmpi_abi.so.1"}
                                : std::vector{"libmpich.so.12", "libmpi.so.12", "libmpi_abi.so.1"};
    for (const char* file : files) {
      void* const scope = dlopen(file, RTLD_NOW | RTLD_GLOBAL);
      if (scope == nullptr) continue;
      if (std::optional<MpiObject> object = reached_from(scope)) return *object;
    }
    return comm_error("these ranks can only meet through MPI, but ", files[0],
                      " could not be loaded. On every host, install ",
                      open_mpi ? "Open MPI (apt install openmpi-bin)" : "MPICH (apt install mpich)",
                      ", or add its folder to LD_LIBRARY_PATH");
  }

  const std::string& file() const { return file_; }

  /// Returns null if the library has no such symbol.
  template <class T>
  T find(const char* name) const {
    return reinterpret_cast<T>(dlsym(handle_, name));
  }

  /// Returns the address of one of the library's variables. If the program refers to the variable
  /// too, the linker has copied it into the program, and the library uses that copy.
  std::uintptr_t address_of(const char* name) const {
    void* const moved = dlsym(RTLD_DEFAULT, name);
    return moved != nullptr ? reinterpret_cast<std::uintptr_t>(moved) : find<std::uintptr_t>(name);
  }

  /// Identifies the library's ABI, and fails unless it is clearly a known one.
  Result<MpiAbi> abi() const {
    const int standard_abi = major_version("MPI_Abi_get_version");
    if (standard_abi == 1 && major_version("MPI_Get_version") >= 5) return MpiAbi::standard;

    // Drafts of the standard ABI have other constants, under their implementation's usual name.
    const std::string name = product();
    if (standard_abi <= 0 && file_.find("libmpi_abi") == std::string::npos) {
      if (find<void*>("ompi_mpi_comm_world") != nullptr) return MpiAbi::open_mpi;
      const bool is_mpich =
          std::ranges::any_of(std::array{"MPICH", "MVAPICH", "Intel(R) MPI"},
                              [&](const char* own) { return name.find(own) != std::string::npos; });
      // MPICH's interface defines MPI_DUP_FN as this function.
      if (is_mpich && find<void*>("MPIR_Dup_fn") != nullptr) return MpiAbi::mpich;
    }
    const std::string_view first_line = std::string_view(name).substr(0, name.find('\n'));
    return comm_error("the MPI library ", file_, " (", first_line.substr(0, 80),
                      ") has an ABI that is not known; it must have that of Open MPI, that of "
                      "MPICH, or version 1 of MPI 5's standard ABI");
  }

 private:
  MpiObject(void* handle, std::string file) : handle_(handle), file_(std::move(file)) {}

  /// Lists the loaded objects. The program itself comes first, with an empty name.
  static std::vector<std::string> loaded_files() {
    std::vector<std::string> files;
    dl_iterate_phdr(
        [](dl_phdr_info* object, std::size_t, void* list) {
          static_cast<std::vector<std::string>*>(list)->emplace_back(object->dlpi_name);
          return 0;
        },
        &files);
    return files;
  }

  /// Returns the object that provides MPI to `scope`. The PMPI name is tried first, because a
  /// profiler may wrap the MPI name.
  static std::optional<MpiObject> reached_from(void* scope) {
    void* function = dlsym(scope, "PMPI_Isend");
    if (function == nullptr) function = dlsym(scope, "MPI_Isend");
    Dl_info home{};
    if (function == nullptr || dladdr(function, &home) == 0) return std::nullopt;
    void* const library = dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    return MpiObject(library != nullptr ? library : dlopen(nullptr, RTLD_LAZY), home.dli_fname);
  }

  bool is_initialized() const {
    const auto ask = find<int (*)(int*)>("MPI_Initialized");
    int initialized = 0;
    return ask != nullptr && ask(&initialized) == 0 && initialized != 0;
  }

  /// Calls a function that reports a version, and returns -1 if the library lacks it.
  int major_version(const char* function) const {
    const auto ask = find<int (*)(int*, int*)>(function);
    std::array version{-1, -1};
    return ask != nullptr && ask(&version[0], &version[1]) == 0 ? version[0] : -1;
  }

  /// Returns the library's description of itself.
  std::string product() const {
    const auto ask = find<int (*)(char*, int*)>("MPI_Get_library_version");
    // The buffer is eight times as long as the standard ABI's limit.
    std::vector<char> text(std::size_t{1} << 16);
    int size = 0;
    return ask != nullptr && ask(text.data(), &size) == 0 ? text.data() : "of no stated version";
  }

  void* handle_;
  std::string file_;
};

}  // namespace tilewright::comm::detail
