// An MPI library of one rank with the handles and constants of MPI 5's standard ABI. It aborts if
// it is given any others. ABI_VERSION and PRODUCT set what it says of itself.

#include <cstdint>
#include <cstdlib>
#include <cstring>

#ifndef PRODUCT
#define PRODUCT "Stub MPI"
#endif

namespace {

using Handle = std::uintptr_t;

constexpr Handle comm_world = 0x101;
constexpr Handle errors_return = 0x143;
constexpr Handle request_null = 0x180;
constexpr Handle byte = 0x247;
constexpr int thread_serialized = 2048;

// Real handles are pointers, so these do not fit in an int.
constexpr Handle duplicate = Handle{1} << 40;
constexpr Handle pending = Handle{2} << 40;

int initialized = 0;

int require(bool condition) {
  if (!condition) std::abort();
  return 0;
}

template <class T>
int give(T* result, T value) {
  *result = value;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

#ifdef ABI_VERSION
int MPI_Abi_get_version(int* major, int* minor) {
  return give(major, ABI_VERSION) + give(minor, 0);
}
#endif

int MPI_Get_library_version(char* text, int* size) {
  return give(size, static_cast<int>(std::strlen(std::strcpy(text, PRODUCT))));
}

int MPI_Get_version(int* major, int* minor) { return give(major, 5) + give(minor, 0); }
int MPI_Initialized(int* flag) { return give(flag, initialized); }
int MPI_Finalized(int* flag) { return give(flag, 0); }
int MPI_Finalize() { return 0; }
int MPI_Query_thread(int* level) { return give(level, thread_serialized); }

int MPI_Init_thread(int*, char***, int wanted, int* level) {
  initialized = 1;
  return require(wanted == thread_serialized) + give(level, wanted);
}

Handle MPI_Comm_fromint(int number) { return static_cast<Handle>(number); }
int MPI_Comm_rank(Handle comm, int* rank) { return require(comm == comm_world) + give(rank, 0); }
int MPI_Comm_size(Handle comm, int* size) { return require(comm == comm_world) + give(size, 1); }
int MPI_Comm_free(Handle* comm) { return require(*comm == duplicate); }

int MPI_Comm_idup(Handle comm, Handle* copy, Handle* request) {
  return require(comm == comm_world) + give(copy, duplicate) + give(request, pending);
}

int MPI_Comm_set_errhandler(Handle comm, Handle handler) {
  return require(comm == duplicate && handler == errors_return);
}

int MPI_Iallgather(const void* from, int count, Handle from_type, void* to, int, Handle to_type,
                   Handle comm, Handle* request) {
  std::memcpy(to, from, static_cast<std::size_t>(count));
  return require(from_type == byte && to_type == byte && comm == duplicate) +
         give(request, pending);
}

int MPI_Test(Handle* request, int* done, void* status) {
  require(*request == pending && status == nullptr);
  return give(request, request_null) + give(done, 1);
}

// One rank has no use for these.
int MPI_Isend() { return require(false); }
int MPI_Irecv() { return require(false); }
int MPI_Cancel() { return require(false); }
int MPI_Error_string() { return require(false); }
}
// NOLINTEND(readability-identifier-naming)
