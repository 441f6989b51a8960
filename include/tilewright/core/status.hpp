#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace tilewright {

enum class StatusCode : std::uint8_t {
  ok,
  invalid_value,
  invalid_type,
  out_of_memory,
  comm_error,  ///< Another rank is lost, late, or made another call.
};

/// Success, or a failure whose message names the argument, what it was and what it must be.
class [[nodiscard]] Status {
 public:
  Status() = default;

  /// The message is `pieces`, strings and integers, joined.
  template <class... Pieces>
  [[gnu::cold, gnu::noinline]] explicit Status(StatusCode code, const Pieces&... pieces)
      : code_(code) {
    (append(pieces), ...);
  }

  bool ok() const { return code_ == StatusCode::ok; }
  StatusCode code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  void append(std::string_view text) { message_ += text; }
  void append(std::integral auto number) { message_ += std::to_string(number); }

  StatusCode code_ = StatusCode::ok;
  std::string message_;
};

template <class... Pieces>
Status invalid_value(const Pieces&... pieces) {
  return Status(StatusCode::invalid_value, pieces...);
}

template <class... Pieces>
Status invalid_type(const Pieces&... pieces) {
  return Status(StatusCode::invalid_type, pieces...);
}

template <class... Pieces>
Status comm_error(const Pieces&... pieces) {
  return Status(StatusCode::comm_error, pieces...);
}

/// A value, or the Status that says why there is none. Check `ok()` before using the value.
template <class T>
class [[nodiscard]] Result {
 public:
  Result(const T& value) : value_(value) {}
  Result(T&& value) : value_(std::move(value)) {}
  Result(Status failure) : status_(std::move(failure)) {}

  bool ok() const { return value_.has_value(); }
  const Status& status() const& { return status_; }
  Status status() && { return status_; }

  T& operator*() & { return *value_; }
  const T& operator*() const& { return *value_; }
  T operator*() && { return std::move(*value_); }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }

 private:
  std::optional<T> value_;
  Status status_;
};

}  // namespace tilewright

/// Returns a failed Status from the enclosing function.
#define TILEWRIGHT_TRY(...)                                                      \
  do {                                                                           \
    const ::tilewright::Status& tilewright_status = (__VA_ARGS__);               \
    if (!tilewright_status.ok()) return ::tilewright::Status(tilewright_status); \
  } while (false)
