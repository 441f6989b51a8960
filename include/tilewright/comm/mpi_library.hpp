#pragma once

#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>

#include "tilewright/comm/mpi_loader.hpp"

namespace tilewright::comm::detail {

/// The values of the MPI constants that Tilewright needs, which differ between ABIs.
struct MpiConstants {
  std::uintptr_t comm_world;
  std::uintptr_t comm_null;
  std::uintptr_t errors_return;
  std::uintptr_t byte;
  std::uintptr_t status_ignore;
  int any_source;
  int thread_serialized;

  static MpiConstants of(const MpiObject& object, MpiAbi abi) {
    if (abi == MpiAbi::standard) return {0x101, 0x100, 0x143, 0x247, 0, -1, 2048};
    if (abi == MpiAbi::mpich) return {0x44000000, 0x04000000, 0x54000001, 0x4c00010d, 1, -2, 2};
    return {object.address_of("ompi_mpi_comm_world"),
            object.address_of("ompi_mpi_comm_null"),
            object.address_of("ompi_mpi_errors_return"),
            object.address_of("ompi_mpi_byte"),
            0,
            -1,
            2};
  }
};

/// The MPI functions that Tilewright needs, looked up at run time. A build therefore needs no MPI,
/// and works with every known ABI.
///
/// MPICH's handles are ints, and those of the other ABIs are pointers. Both are passed in one
/// register. MPICH writes only half of a Handle, so set a Handle to 0 before MPI writes to it.
class MpiLibrary : public MpiConstants {
 public:
  using Handle = std::uintptr_t;

  /// Looks up the functions in `object`, and fails if one is missing or the ABI is unknown.
  static Result<MpiLibrary> bind(const Result<MpiObject>& object) {
    TILEWRIGHT_TRY(object.status());
    const Result<MpiAbi> abi = object->abi();
    TILEWRIGHT_TRY(abi.status());
    MpiLibrary library(*object, *abi);
    if (library.missing_ == nullptr) return library;
    return comm_error("the MPI library ", object->file(), " has no ", library.missing_,
                      "; it must implement MPI 3 or later");
  }

  MpiAbi abi() const { return abi_; }

  /// Initialises MPI unless that has been done. In that case it also finalises MPI when the process
  /// exits with success. After a failure MPI_Finalize could wait for ever, whereas skipping it
  /// makes the launcher end the other ranks.
  Status start() const {
    TILEWRIGHT_TRY(check_not_ended());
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

  Status check_not_ended() const {
    return has_ended() ? comm_error("MPI has been finalised") : Status();
  }

  bool serves_any_thread() const {
    int level = 0;
    return query_thread_(&level) == 0 && level >= thread_serialized;
  }

  /// Returns the communicator for which MPI_Comm_c2f, or the standard ABI's MPI_Comm_toint, gave
  /// `number`.
  Handle from_number(int number) const {
    return from_number_ != nullptr ? from_number_(number) : static_cast<unsigned>(number);
  }

  /// Tests `request` without blocking, and sets it to 0 if it has completed.
  Status test(Handle& request) const {
    int done = 0;
    if (request != 0) TILEWRIGHT_TRY(check(test_(&request, &done, status_ignore)));
    if (done != 0) request = 0;
    return {};
  }

  /// Converts an MPI return code to a Status.
  Status check(int code) const {
    if (code == 0) return {};
    std::array<char, 1024> text{};
    int size = 0;
    error_string_(code, text.data(), &size);
    return comm_error("MPI failed: ", text.data());
  }

 private:
  MpiLibrary(const MpiObject& object, MpiAbi abi)
      : MpiConstants(of(object, abi)), object_(object), abi_(abi) {
    if (abi != MpiAbi::mpich)
      from_number_ =
          need<Handle(int)>(abi == MpiAbi::standard ? "MPI_Comm_fromint" : "MPI_Comm_f2c");
  }

  /// Looks up a function, and records its name in `missing_` if the library lacks it.
  template <class Function>
  Function* need(const char* name) {
    auto* const function = object_.find<Function*>(name);
    if (function == nullptr) missing_ = name;
    return function;
  }

  template <class... Parameters>
  using Call = int (*)(Parameters...);

  /// Converts to the function of that name, with the type of the member that it initialises.
  struct Named {
    MpiLibrary* library;
    const char* name;

    template <class... Parameters>
    operator Call<Parameters...>() const {
      return library->need<int(Parameters...)>(name);
    }
  };

  MpiObject object_;
  MpiAbi abi_;
  const char* missing_ = nullptr;
  Handle (*from_number_)(int) = nullptr;
  Call<int*> initialized_ = Named{this, "MPI_Initialized"};
  Call<int*> finalized_ = Named{this, "MPI_Finalized"};
  Call<int*, char***, int, int*> init_thread_ = Named{this, "MPI_Init_thread"};
  Call<int*> query_thread_ = Named{this, "MPI_Query_thread"};
  Call<> finalize_ = Named{this, "MPI_Finalize"};
  Call<Handle*, int*, Handle> test_ = Named{this, "MPI_Test"};
  Call<int, char*, int*> error_string_ = Named{this, "MPI_Error_string"};

 public:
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
