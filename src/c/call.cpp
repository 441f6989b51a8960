#include "call.hpp"

#include <cstdio>

#include "tilewright/device/graph.hpp"

namespace tilewright::detail {
namespace {

static_assert(TW_MAX_RANK == max_rank && std::same_as<std::int64_t, Index>);

/// The types, indexed by the C header's numbers, which stay fixed even if DType's change.
constexpr std::array c_dtypes{DType::f32, DType::f16, DType::bf16,    DType::i8,
                              DType::u8,  DType::i32, DType::f8_e4m3, DType::f8_e5m2};

/// This is a fixed array, so that reporting a failed allocation does not allocate.
thread_local std::array<char, 1024> last_error{};

tw_status fail(tw_status code, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return code;
}

tw_status c_code(StatusCode code) {
  if (code == StatusCode::invalid_value) return TW_INVALID_VALUE;
  if (code == StatusCode::invalid_type) return TW_INVALID_TYPE;
  return code == StatusCode::out_of_memory ? TW_OUT_OF_MEMORY : TW_INTERNAL_ERROR;
}

}  // namespace

tw_status call_from_c(FunctionRef<Status(Arguments&)> body) noexcept {
  try {
    Arguments given;
    const auto call = [&] { return body(given); };
    const Status status = recording != nullptr ? recording->all_or_none(call) : call();
    return status.ok() ? TW_OK : fail(c_code(status.code()), status.message().c_str());
  } catch (const std::bad_alloc&) {
    return fail(TW_OUT_OF_MEMORY, "an allocation failed");
  } catch (const std::exception& error) {
    return fail(TW_INTERNAL_ERROR, error.what());
  } catch (...) {
    return fail(TW_INTERNAL_ERROR, "an unknown exception was thrown");
  }
}

bool Arguments::require(std::string_view name, const void* pointer) {
  if (pointer == nullptr) refuse(invalid_value(name, " is null; it must be given"));
  return pointer != nullptr;
}

bool Arguments::has_elements(std::string_view name, const void* data, Index rows, Index columns) {
  if (std::min(rows, columns) < 0) {
    refuse(
        invalid_value(name, " has a size of ", std::min(rows, columns), "; it must be at least 0"));
    return false;
  }
  if (rows == 0 || columns == 0) return true;
  if (columns <= max_elements / rows) return require(name, data);
  refuse(invalid_value(name, " has a size of ", std::max(rows, columns),
                       "; it must stay within 2^52 elements"));
  return false;
}

DType Arguments::dtype(std::string_view name, tw_dtype given) {
  if (given >= 0 && given < std::ssize(c_dtypes)) return c_dtypes[static_cast<std::size_t>(given)];
  refuse(invalid_type(name, " has dtype ", given, "; it must be from TW_F32 to TW_F8_E5M2"));
  return DType::f32;
}

AnyArray Arguments::array(std::string_view name, const tw_array* given) {
  if (!require(name, given)) return {};
  if (given->rank < 0 || given->rank > max_rank) {
    refuse(invalid_value(name, " has rank ", given->rank, "; it must be from 0 to ", max_rank));
    return {};
  }
  const auto rank = static_cast<std::size_t>(given->rank);
  const ArrayLayout layout({given->shape, rank},
                           {given->strides, given->strides != nullptr ? rank : 0});
  const AnyArray result(given->data, dtype(name, given->dtype), layout);
  refuse(check_array(name, result, Kinds::any));
  return result;
}

AnyOutput Arguments::output(std::string_view name, const tw_array* given) {
  const AnyArray view = array(name, given);
  return {const_cast<void*>(view.data()), view.dtype(), view.layout()};
}

std::optional<AnyArray> Arguments::optional(std::string_view name, const tw_array* given) {
  return given != nullptr ? std::optional(array(name, given)) : std::nullopt;
}

std::string_view Arguments::text(std::string_view name, const char* given) {
  return require(name, given) ? given : "";
}

ops::LinearWeights Arguments::weights(std::string_view name, const tw_weights* given) {
  return require(name, given) ? ops::LinearWeights(given->value) : AnyArray();
}

std::optional<Norm> Arguments::norm(const tw_norm* given) {
  if (given == nullptr) return std::nullopt;
  if (given->kind != TW_RMS_NORM && given->kind != TW_LAYER_NORM) {
    refuse(invalid_value("the norm's kind is ", given->kind,
                         "; it must be TW_RMS_NORM or TW_LAYER_NORM"));
  }
  const f32 usual_eps = given->kind == TW_RMS_NORM ? 1e-6F : 1e-5F;
  return Norm{given->kind == TW_RMS_NORM ? NormKind::rms : NormKind::layer,
              optional("the norm's weight", given->weight),
              optional("the norm's bias", given->bias), given->eps == 0 ? usual_eps : given->eps};
}

ops::Activation Arguments::activation(const char* name, ops::Activation otherwise) {
  if (name == nullptr) return otherwise;
  const Result<ops::Activation> parsed = ops::parse_activation(name);
  refuse(parsed.status());
  return parsed.ok() ? *parsed : otherwise;
}

ActivationFormat Arguments::activations(const char* name) {
  if (name == nullptr) return ActivationFormat::automatic;
  const Result<ActivationFormat> parsed = ops::parse_activation_format(name);
  refuse(parsed.status());
  return parsed.ok() ? *parsed : ActivationFormat::automatic;
}

}  // namespace tilewright::detail

using tw::detail::Arguments;
using tw::detail::call_from_c;

const char* tw_last_error() { return tw::detail::last_error.data(); }

const char* tw_version() { return TILEWRIGHT_VERSION; }

tw_status tw_set_num_threads(int64_t threads) {
  return call_from_c([&](Arguments& /*given*/) { return tw::set_num_threads(threads); });
}

tw_status tw_get_num_threads(int64_t* threads) {
  return call_from_c([&](Arguments& given) {
    if (!given.require("threads", threads)) return given.status();
    const tw::Result<int> count = tw::get_num_threads();
    if (count.ok()) *threads = *count;
    return count.status();
  });
}

void tw_set_batch_invariant(int on) { tw::set_batch_invariant(on != 0); }
