#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <span>

#include "tilewright/core/status.hpp"
#include "tilewright/runtime/fork.hpp"
#include "tilewright/runtime/thread_pool.hpp"
#include "tilewright/runtime/timeline.hpp"

// The process's trace, in the JSON format that Perfetto reads.

namespace tilewright {
namespace detail {

/// Writes the trace. Each call is appended when it ends, and the file is valid JSON between calls,
/// so the trace takes no memory and survives if the process is killed.
class TraceFile {
 public:
  /// Never destroyed, so that operators still work while the process exits.
  static TraceFile& instance() {
    static auto* const file = new TraceFile;
    return *file;
  }

  /// Returns whether calls are recorded, or the error from opening TILEWRIGHT_TRACE.
  Result<bool> wanted() const {
    if (misconfigured_) return from_environment_;
    return recording_ && generation_ == fork_generation();
  }

  [[gnu::cold]] Status start(const std::string& path, std::string_view source) {
    if (generation_ != fork_generation()) {
      return invalid_value("this process is the child of a fork, where there is no tracing");
    }
    const std::lock_guard lock(mutex_);
    if (file_ >= 0) {
      return invalid_value("a trace is being recorded already, in '", path_,
                           "'; stop it, or unset TILEWRIGHT_TRACE");
    }
    path_ = path;
    if (!open_locked(0)) open_numbered(path);
    end_ = 0;
    named_tracks_.clear();
    origin_ = Timeline::now();
    if (file_ < 0 || ftruncate(file_, 0) != 0 ||
        !append(R"({"displayTimeUnit":"ns","traceEvents":[)"
                "\n" +
                name_event("process", 0, "Tilewright"))) {
      Status failure = invalid_value(source, " is '", path_,
                                     "', which cannot be written: ", std::strerror(errno));
      close();
      return failure;
    }
    cut_short_ = {};
    misconfigured_ = false;
    recording_ = true;
    return {};
  }

  Status stop() {
    if (generation_ != fork_generation()) return {};
    const std::lock_guard lock(mutex_);
    close();
    return std::exchange(cut_short_, {});
  }

  /// Appends one call's events. `arguments` are the members of a JSON object.
  [[gnu::cold]] void record(std::string_view name, const std::string& arguments, Index begin,
                            Index end, std::span<const Timeline> workers, const Timeline* link) {
    const std::lock_guard lock(mutex_);
    if (!recording_ || begin < origin_) return;

    const Index caller = caller_number();
    std::string text = name_tracks(caller, std::ssize(workers));
    text += span_event(name, track(caller, -1), begin, end) + R"(,"args":{)" + arguments + "}}";
    for (const Timeline& worker : workers) {
      const Index own = track(caller, &worker - workers.data());
      worker.for_each_span(begin, end, [&](Phase phase, Index from, Index to) {
        text += span_event(phase_name(phase), own, from, to) + "}";
      });
    }
    if (link != nullptr) text += link_events(*link, track(caller, max_threads), begin, end);
    const bool full = end_ + std::ssize(text) > most_bytes;
    if (full || !append(text)) {
      cut_short_ = invalid_value("the trace in '", path_, "' ends early: ",
                                 full ? "it reached its limit of 1 GiB" : std::strerror(errno));
      if (append("")) static_cast<void>(ftruncate(file_, end_ + std::ssize(ending)) == 0);
      recording_ = false;
    }
  }

 private:
  static constexpr Index most_bytes = Index{1} << 30;
  static constexpr std::string_view ending = "\n]}\n";

  [[gnu::cold]] TraceFile() {
    const char* path = std::getenv("TILEWRIGHT_TRACE");
    if (path != nullptr && *path != '\0') from_environment_ = start(path, "TILEWRIGHT_TRACE");
    misconfigured_ = !from_environment_.ok();
  }

  /// Opens and locks the file. Returns false if another process holds the lock, as happens to a
  /// child that inherits TILEWRIGHT_TRACE.
  bool open_locked(int flags) {
    file_ = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK | flags, 0666);
    if (file_ < 0 || flock(file_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
    ::close(std::exchange(file_, -1));
    return false;
  }

  /// Opens `path` plus the process id. The user did not choose that name, so the file must be new.
  [[gnu::cold]] void open_numbered(const std::string& path) {
    const std::string own = path + "." + std::to_string(process_);
    path_ = own;
    for (Index copy = 2; !open_locked(O_EXCL) || (file_ < 0 && errno == EEXIST); ++copy)
      path_ = own + "-" + std::to_string(copy);
  }

  /// Overwrites the closing brackets with `text`, and writes them again after it.
  bool append(std::string text) {
    text += ending;
    for (Index done = 0; done < std::ssize(text);) {
      const Index written = pwrite(file_, text.data() + done,
                                   text.size() - static_cast<std::size_t>(done), end_ + done);
      if (written < 0) return false;
      done += written;
    }
    end_ += std::ssize(text) - std::ssize(ending);
    return true;
  }

  void close() {
    recording_ = false;
    if (file_ < 0) return;
    flock(file_, LOCK_UN);  // The child of a fork may have it open too.
    ::close(std::exchange(file_, -1));
  }

  Index caller_number() {
    thread_local const Index number = callers_++;
    return number;
  }

  /// Each calling thread has a track for its calls, and after it one for each worker.
  static Index track(Index caller, Index worker) { return caller * 10000 + worker + 2; }

  [[gnu::cold]] std::string name_tracks(Index caller, Index workers) {
    named_tracks_.resize(static_cast<std::size_t>(callers_), -1);
    std::string text;
    for (Index& worker = named_tracks_[static_cast<std::size_t>(caller)]; worker < workers;
         ++worker) {
      text += ",\n" + name_event("thread", track(caller, worker),
                                 worker < 0 ? "calls" : "worker " + std::to_string(worker));
    }
    return text;
  }

  [[gnu::cold]] std::string link_events(const Timeline& link, Index own, Index begin,
                                        Index end) const {
    std::string text = ",\n" + name_event("thread", own, "link");
    link.for_each_span(begin, end, [&](Phase phase, Index from, Index to) {
      if (phase == Phase::transfer) text += span_event(phase_name(phase), own, from, to) + "}";
    });
    return text;
  }

  std::string name_event(const char* of, Index track, const std::string& name) const {
    std::array<char, 160> text;
    std::snprintf(text.data(), text.size(),
                  R"({"ph":"M","name":"%s_name","pid":%d,"tid":%lld,"args":{"name":"%s"}})", of,
                  process_, static_cast<long long>(track), name.c_str());
    return text.data();
  }

  /// Returns one event, without its closing brace.
  /// Times are in microseconds, written the same in every locale.
  std::string span_event(std::string_view name, Index track, Index begin, Index end) const {
    const std::lldiv_t start = std::lldiv(begin - origin_, 1000);
    const std::lldiv_t length = std::lldiv(end - begin, 1000);
    std::array<char, 200> text;
    std::snprintf(
        text.data(), text.size(),
        ",\n"
        R"({"ph":"X","name":"%.*s","pid":%d,"tid":%lld,"ts":%lld.%03lld,"dur":%lld.%03lld)",
        static_cast<int>(name.size()), name.data(), process_, static_cast<long long>(track),
        start.quot, start.rem, length.quot, length.rem);
    return text.data();
  }

  const unsigned generation_ = fork_generation();
  const int process_ = getpid();
  std::atomic<bool> recording_{false};
  std::atomic<bool> misconfigured_{false};
  std::mutex mutex_;
  std::string path_;
  int file_ = -1;
  Index end_ = 0;
  Index origin_ = 0;
  Index callers_ = 0;
  std::vector<Index> named_tracks_;  // For each caller, the first worker without a name.
  Status cut_short_;
  Status from_environment_;
};

}  // namespace detail

/// Records every later call, of any thread, in a file for ui.perfetto.dev. If another process is
/// recording there, this one's id is added to the name.
inline Status start_trace(const std::string& path) {
  return detail::TraceFile::instance().start(path, "the trace's path");
}

/// Fails if the trace had to end early. The file is valid all the same.
inline Status stop_trace() { return detail::TraceFile::instance().stop(); }

}  // namespace tilewright
