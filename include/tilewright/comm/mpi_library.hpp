#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>

#include "tilewright/core/status.hpp"

namespace tilewright::comm::detail {

enum class MpiFamily : std::uint8_t { open_mpi, mpich };

/// The few MPI functions that we need, from the library that is found at run time. So a build needs
/// no MPI, and serves both families of binary interface.
///
/// Open MPI's handles are pointers and MPICH's are ints. Either passes as one word; so that it can
/// be received in one, a Handle must begin as 0.
class MpiLibrary {
 public:
  using Handle = std::uintptr_t;

  /// The one that the process has loaded already, if any.
  static Result<MpiLibrary> loaded() {
    for (const char* file : files) dlopen(file, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
    if (find<void*>("MPI_Isend") == nullptr)
      return invalid_value("no Open MPI or MPICH library is loaded in this process");
    MpiLibrary library;
    if (library.missing_ == nullptr) return library;
    return comm_error("the MPI library has no ", library.missing_,
                      "; it must be Open MPI 3 or MPICH 3.2, or later");
  }

  /// That, or else the family's.
  static Result<MpiLibrary> load(MpiFamily family) {
    if (Result<MpiLibrary> library = loaded(); library.ok()) return library;
    const bool open_mpi = family == MpiFamily::open_mpi;
    for (std::size_t i = open_mpi ? 0 : 1; i < (open_mpi ? 1 : files.size()); ++i) {
      if (dlopen(files[i], RTLD_NOW | RTLD_GLOBAL) != nullptr) return loaded();
    }
    return comm_error("the ranks are on several hosts, which needs MPI, but ",
                      files[open_mpi ? 0 : 1], " could not be loaded. On every host, install ",
                      open_mpi ? "Open MPI (apt install openmpi-bin)" : "MPICH (apt install mpich)",
                      ", or add its folder to LD_LIBRARY_PATH");
  }

  /// Starts MPI if nobody has, and then ends it when the process exits with success. After a
  /// failure, that could wait for ever; leaving it out has the launcher end the other ranks.
  Status start() const {
    if (has_ended()) return comm_error("MPI has been finalised");
    int started = 0;
    TILEWRIGHT_TRY(check(initialized_(&started)));
    if (started != 0) return {};
    int level = 0;
    TILEWRIGHT_TRY(check(init_thread_(nullptr, nullptr, thread_serialized, &level)));
    static const MpiLibrary starter = *this;
    static const pid_t process = getpid();
    on_exit(
        [](int code, void*) {
          if (code == 0 && getpid() == process && !starter.has_ended()) starter.finalize_();
        },
        nullptr);
    return {};
  }

  bool has_ended() const {
    int ended = 0;
    return finalized_(&ended) != 0 || ended != 0;
  }

  bool serves_any_thread() const {
    int level = 0;
    return query_thread_(&level) == 0 && level >= thread_serialized;
  }

  Handle world() const { return constant("ompi_mpi_comm_world", 0x44000000); }
  Handle null_communicator() const { return constant("ompi_mpi_comm_null", 0x04000000); }
  Handle errors_return() const { return constant("ompi_mpi_errors_return", 0x54000001); }

  /// The communicator with this Fortran number.
  Handle from_fortran(int number) const {
    return open_mpi_ ? find<Handle (*)(int)>("MPI_Comm_f2c")(number)
                     : static_cast<unsigned>(number);
  }

  /// Sets `request` to 0 if it is done.
  Status test(Handle& request) const {
    int done = 0;
    if (request != 0) TILEWRIGHT_TRY(check(test_(&request, &done, ignore_status_)));
    if (done != 0) request = 0;
    return {};
  }

  Status check(int code) const {
    if (code == 0) return {};
    std::array<char, 1024> text{};
    int size = 0;
    error_string_(code, text.data(), &size);
    return comm_error("MPI failed: ", text.data());
  }

 private:
  static constexpr std::array files{"libmpi.so.40", "libmpich.so.12", "libmpi.so.12"};
  static constexpr int thread_serialized = 2;

  template <class T>
  static T find(const char* name) {
    return reinterpret_cast<T>(dlsym(RTLD_DEFAULT, name));
  }

  template <class Function>
  Function* need(const char* name) {
    auto* const function = find<Function*>(name);
    if (function == nullptr) missing_ = name;
    return function;
  }

  Handle constant(const char* in_open_mpi, Handle in_mpich) const {
    return open_mpi_ ? find<Handle>(in_open_mpi) : in_mpich;
  }

  MpiLibrary() = default;

  template <class... Parameters>
  using Call = int (*)(Parameters...);

  /// Becomes the function of that name, whatever type it is to have.
  struct Named {
    MpiLibrary* library;
    const char* name;

    template <class... Parameters>
    operator Call<Parameters...>() const {
      return library->need<int(Parameters...)>(name);
    }
  };

  const char* missing_ = nullptr;
  bool open_mpi_ = find<void*>("ompi_mpi_comm_world") != nullptr;
  Handle ignore_status_ = open_mpi_ ? 0 : 1;
  Call<int*> initialized_ = Named{this, "MPI_Initialized"};
  Call<int*> finalized_ = Named{this, "MPI_Finalized"};
  Call<int*, char***, int, int*> init_thread_ = Named{this, "MPI_Init_thread"};
  Call<int*> query_thread_ = Named{this, "MPI_Query_thread"};
  Call<> finalize_ = Named{this, "MPI_Finalize"};
  Call<Handle*, int*, Handle> test_ = Named{this, "MPI_Test"};
  Call<int, char*, int*> error_string_ = Named{this, "MPI_Error_string"};

 public:
  Handle byte = constant("ompi_mpi_byte", 0x4c00010d);
  int any_source = open_mpi_ ? -1 : -2;
  Call<Handle, int*> comm_rank = Named{this, "MPI_Comm_rank"};
  Call<Handle, int*> comm_size = Named{this, "MPI_Comm_size"};
  Call<Handle, Handle*, Handle*> comm_idup = Named{this, "MPI_Comm_idup"};
  Call<Handle*> comm_free = Named{this, "MPI_Comm_free"};
  Call<Handle, Handle> comm_set_errhandler = Named{this, "MPI_Comm_set_errhandler"};
  Call<const void*, int, Handle, int, int, Handle, Handle*> isend = Named{this, "MPI_Isend"};
  Call<void*, int, Handle, int, int, Handle, Handle*> irecv = Named{this, "MPI_Irecv"};
  Call<const void*, int, Handle, void*, int, Handle, Handle, Handle*> iallgather =
      Named{this, "MPI_Iallgather"};
  Call<Handle*> cancel = Named{this, "MPI_Cancel"};
};

}  // namespace tilewright::comm::detail
