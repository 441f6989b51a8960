#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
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
  comm_error,  ///< Another rank was lost, timed out or made a different call.
};

namespace detail {

/// A string or an integer in an error's message.
class MessagePiece {
 public:
  template <std::convertible_to<std::string_view> Text>
  MessagePiece(const Text& text) : text_(text) {}
  MessagePiece(std::integral auto number) : number_(static_cast<std::int64_t>(number)) {}

  std::string text() const { return number_ ? std::to_string(*number_) : std::string(text_); }

 private:
  std::string_view text_;
  std::optional<std::int64_t> number_;
};

}  // namespace detail

/// Success, or a failure whose message names the argument, what it was and what it must be.
///
/// Nearly every function returns one, so it is a single pointer, and what only a failure needs is
/// kept out of line. That saves a good part of a kernel's compile time.
class [[nodiscard]] Status {
 public:
  Status() = default;

  /// Joins `pieces`, which are strings and integers, into the message.
  template <class... Pieces>
  [[gnu::cold, gnu::noinline]] explicit Status(StatusCode code, const Pieces&... pieces)
      : failure_(describe(code, {detail::MessagePiece(pieces)...})) {}

  Status(const Status& other) : failure_(other.ok() ? nullptr : copy(*other.failure_)) {}
  Status(Status&& other) noexcept : failure_(std::exchange(other.failure_, nullptr)) {}

  Status& operator=(Status other) noexcept {
    std::swap(failure_, other.failure_);
    return *this;
  }

  ~Status() {
    if (!ok()) destroy(failure_);
  }

  bool ok() const { return failure_ == nullptr; }
  StatusCode code() const { return ok() ? StatusCode::ok : failure_->code; }

  const std::string& message() const {
    static const std::string none;
    return ok() ? none : failure_->message;
  }

 private:
  struct Failure {
    StatusCode code;
    std::string message;
  };

  [[gnu::cold, gnu::noinline]] static Failure* describe(
      StatusCode code, std::initializer_list<detail::MessagePiece> pieces) {
    Failure failure{code, {}};
    for (const detail::MessagePiece& piece : pieces) failure.message += piece.text();
    return code == StatusCode::ok ? nullptr : copy(failure);
  }

  [[gnu::cold, gnu::noinline]] static Failure* copy(const Failure& from) {
    return new Failure(from);
  }
  [[gnu::cold, gnu::noinline]] static void destroy(Failure* failure) { delete failure; }

  Failure* failure_ = nullptr;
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

namespace detail {

/// Unwinds a worker that finds an error. Its launch returns the status.
struct Refusal : std::exception {
  Status status;

  explicit Refusal(Status failure) : status(std::move(failure)) {}
  const char* what() const noexcept override { return status.message().c_str(); }
};

inline void require_ok(const Status& status) {
  if (!status.ok()) [[unlikely]]
    throw Refusal(status);
}

}  // namespace detail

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

/// Evaluates a Status and, if it is a failure, returns it from the enclosing function.
#define TILEWRIGHT_TRY(...)                                                      \
  do {                                                                           \
    const ::tilewright::Status& tilewright_status = (__VA_ARGS__);               \
    if (!tilewright_status.ok()) return ::tilewright::Status(tilewright_status); \
  } while (false)
