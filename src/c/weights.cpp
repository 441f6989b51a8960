#include "call.hpp"
#include "tilewright/ops/formats.hpp"

using tw::detail::Arguments;
using tw::detail::call_from_c;
using tw::detail::create;
using Made = tw::Result<tw::ops::Weights>;

tw_status tw_pack(const tw_array* weight, tw_weights** weights) {
  return create("weights", weights, [&](Arguments& given) -> Made {
    const tw::AnyArray plain = given.array("weight", weight);
    TILEWRIGHT_TRY(given.status());
    return tw::ops::pack(plain);
  });
}

tw_status tw_quantize(const tw_array* weight, const char* format, int64_t group_size,
                      tw_weights** weights) {
  return create("weights", weights, [&](Arguments& given) -> Made {
    const tw::AnyArray plain = given.array("weight", weight);
    const std::string_view name = given.text("format", format);
    TILEWRIGHT_TRY(given.status());
    return tw::ops::quantize(plain, name, group_size);
  });
}

tw_status tw_pack_gguf(const void* raw, size_t bytes, const char* type, int64_t n, int64_t k,
                       tw_weights** weights) {
  return create("weights", weights, [&](Arguments& given) -> Made {
    const auto blocks =
        given.list("raw", static_cast<const tw::u8*>(raw), static_cast<tw::Index>(bytes));
    const std::string_view name = given.text("type", type);
    TILEWRIGHT_TRY(given.status());
    return tw::ops::pack_gguf(blocks, name, n, k);
  });
}

tw_status tw_weights_shape(const tw_weights* weights, int64_t* n, int64_t* k) {
  return call_from_c([&](Arguments& given) {
    if (given.require("weights", weights) && given.require("n", n) && given.require("k", k)) {
      *n = weights->value.n();
      *k = weights->value.k();
    }
    return given.status();
  });
}

tw_status tw_weights_rows(const tw_weights* weights, const int64_t* ids, int64_t count,
                          float* out) {
  return call_from_c([&](Arguments& given) {
    if (!given.require("weights", weights)) return given.status();
    const auto wanted = given.list("ids", ids, count);
    const auto rows = given.matrix("out", out, count, weights->value.k());
    TILEWRIGHT_TRY(given.status());
    return weights->value.rows(wanted, rows);
  });
}

void tw_weights_free(tw_weights* weights) { delete weights; }
