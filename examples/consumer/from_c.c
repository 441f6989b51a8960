/* A linear layer from C: relu(x w^T + bias). */

#include <stdio.h>

#include "tilewright/tilewright.h"

int main(void) {
  const float x_data[] = {1, 2, 3};
  const float weight_data[] = {1, 0, -1, 1, 1, 1};
  const float bias_data[] = {0.5F, 0.5F};
  float out_data[2];

  const tw_array x = {.data = x_data, .dtype = TW_F32, .rank = 1, .shape = {3}};
  const tw_array weight = {.data = weight_data, .dtype = TW_F32, .rank = 2, .shape = {2, 3}};
  const tw_array bias = {.data = bias_data, .dtype = TW_F32, .rank = 1, .shape = {2}};
  const tw_array out = {.data = out_data, .dtype = TW_F32, .rank = 1, .shape = {2}};
  const tw_linear_options options = {.bias = &bias, .activation = "relu"};

  tw_weights* packed;
  tw_status status = tw_pack(&weight, &packed);
  if (status == TW_OK) status = tw_linear(&x, packed, &out, &options);
  tw_weights_free(packed);
  if (status != TW_OK) {
    fprintf(stderr, "%s\n", tw_last_error());
    return 1;
  }
  printf("Tilewright %s gives [%g, %g]\n", tw_version(), out_data[0], out_data[1]);
  return out_data[0] == 0 && out_data[1] == 6.5F ? 0 : 1;
}
