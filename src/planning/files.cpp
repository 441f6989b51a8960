#include "files.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace tilewright::ops::detail {
namespace {

namespace fs = std::filesystem;

/// Owns a file descriptor, and unlocks and closes it on destruction.
class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags)
      : number_(::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  ~Descriptor() {
    if (number_ < 0) return;
    flock(number_, LOCK_UN);  // The child of a fork may have it open too.
    ::close(number_);
  }

  operator int() const { return number_; }

 private:
  int number_;
};

Status failure(const fs::path& path, std::string_view verb) {
  return invalid_value("'", path.string(), "' cannot be ", verb, ": ", std::strerror(errno));
}

fs::path real_path(const fs::path& path) {
  std::error_code ignored;  // An error leaves an empty path, which is refused on use.
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

fs::path unused_name_beside(const fs::path& path) {
  for (Index number = getpid();; ++number) {
    fs::path name = path.string() + "." + std::to_string(number) + ".tmp";
    if (struct stat facts{}; lstat(name.c_str(), &facts) != 0) return name;
  }
}

bool write_all(int file, std::string_view rest) {
  while (!rest.empty()) {
    const ssize_t written = ::write(file, rest.data(), rest.size());
    if (written < 0) return false;
    rest.remove_prefix(static_cast<std::size_t>(written));
  }
  return fsync(file) == 0;
}

}  // namespace

Result<std::string> read_file(const fs::path& path, Index most_bytes) {
  const Descriptor file(path, O_RDONLY);
  struct stat facts {};
  if (file < 0 || fstat(file, &facts) != 0) return failure(path, "read");
  if (!S_ISREG(facts.st_mode) || facts.st_size > most_bytes) {
    return invalid_value("'", path.string(), "' must be a regular file of at most ", most_bytes,
                         " bytes");
  }
  std::string bytes(static_cast<std::size_t>(facts.st_size), '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::read(file, bytes.data() + done, bytes.size() - done);
    if (count < 0) return failure(path, "read");
    done += static_cast<std::size_t>(count);
    if (count == 0) bytes.resize(done);
  }
  return bytes;
}

Status check_replaceable(const fs::path& path) {
  const fs::path target = real_path(path);
  const bool allowed = access(target.parent_path().c_str(), W_OK) == 0 &&
                       (access(target.c_str(), W_OK) == 0 || errno == ENOENT);
  return allowed ? Status() : failure(path, "written");
}

Status replace_file(const fs::path& path, FunctionRef<Result<std::string>()> new_contents) {
  TILEWRIGHT_TRY(check_replaceable(path));
  const fs::path target = real_path(path);

  // The folder is locked and not the file, because the rename replaces the file.
  const Descriptor folder(target.parent_path(), O_RDONLY | O_DIRECTORY);
  if (folder < 0) return failure(path, "written");
  while (flock(folder, LOCK_EX) != 0) {
    if (errno != EINTR) return failure(path, "locked");
  }

  const Result<std::string> contents = new_contents();
  TILEWRIGHT_TRY(contents.status());
  struct stat old {};
  const bool exists = stat(target.c_str(), &old) == 0;

  const fs::path draft = unused_name_beside(target);
  const Descriptor file(draft, O_WRONLY | O_CREAT | O_EXCL);
  if (file < 0) return failure(path, "written");
  if ((!exists || fchmod(file, old.st_mode & 0777) == 0) && write_all(file, *contents) &&
      std::rename(draft.c_str(), target.c_str()) == 0) {
    fsync(folder);
    return {};
  }
  Status status = failure(path, "written");
  unlink(draft.c_str());
  return status;
}

}  // namespace tilewright::ops::detail
