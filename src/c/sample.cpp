#include "tilewright/ops/sample.hpp"

#include <vector>

#include "call.hpp"

tw_status tw_sample(const float* logits, int64_t count, double uniform, int64_t* token,
                    const tw_sample_options* options) {
  return tw::detail::call_from_c([&](tw::detail::Arguments& given) {
    const tw_sample_options asked = tw::detail::or_defaults(options);
    std::span<const float> row = given.list("logits", logits, count);
    const auto seen = given.list("seen", asked.seen, asked.seen_count);
    given.require("token", token);
    TILEWRIGHT_TRY(given.status());

    std::vector<float> penalized;
    if (!seen.empty()) {
      penalized.assign(row.begin(), row.end());
      TILEWRIGHT_TRY(
          tw::ops::penalize(penalized, seen,
                            {asked.repetition_penalty != 0 ? asked.repetition_penalty : 1,
                             asked.presence_penalty, asked.frequency_penalty}));
      row = penalized;
    }
    const tw::Result<tw::Index> chosen = tw::ops::sample(
        row, uniform,
        {asked.temperature, asked.top_k, asked.top_p != 0 ? asked.top_p : 1, asked.min_p});
    if (chosen.ok()) *token = *chosen;
    return chosen.status();
  });
}
