#include "recorder.hpp"

#include "buffers.hpp"
#include "tilewright/ops/rows.hpp"

namespace tilewright::ggml {

Result<std::span<const ops::LinearWeights>> Recorder::weights(Node tensor) {
  std::vector<ops::Weights>& packed = keep(packed_matrices(tensor));
  if (packed.empty() && !float_type(tensor->type)) {
    Result<std::vector<ops::Weights>> fresh = pack_matrices(tensor, tensor->data, context());
    TILEWRIGHT_TRY(fresh.status());
    packed = std::move(*fresh);
  }
  auto& matrices = keep(std::vector<ops::LinearWeights>(packed.begin(), packed.end()));
  for (Index i = 0; packed.empty() && i < tensor->ne[2]; ++i)
    matrices.emplace_back(array_of(tensor).from({i}, 0, array_of(tensor, 2).layout()));
  return std::span<const ops::LinearWeights>(matrices);
}

Result<Matrix<const Index>> Recorder::indices(Node tensor) {
  const Index rows = tensor->ne[1];
  const Index columns = tensor->ne[0];
  const Layout given(mode(rows, stride_of(tensor, 1)), mode(columns, stride_of(tensor, 0)));
  if (tensor->type == GGML_TYPE_I64)
    return Matrix<const Index>(static_cast<const Index*>(tensor->data), given);

  const Matrix<const i32> narrow(static_cast<const i32*>(tensor->data), given);
  const RowMajor<Index> wide = row_major(
      keep(std::vector<Index>(static_cast<std::size_t>(rows * columns))).data(), rows, columns);
  const auto widen = [narrow, wide](Range own) {
    for (Index row = own.begin; row < own.end(); ++row) {
      for (Index column = 0; column < wide.columns(); ++column)
        *wide.address(row, column) = narrow(row, column);
    }
  };
  GraphArrays arrays = GraphArrays().read(memory_of(tensor));
  if (graph_ != nullptr && graph_->writes(arrays)) {
    arrays.write(Matrix<const Index>(wide));
    TILEWRIGHT_TRY(
        ops::for_each_range({arrays, rows, columns * bytes_of<Index>}, widen, context()));
  } else {
    before_each_replay([widen, rows] { widen({0, rows}); });
  }
  return Matrix<const Index>(wide);
}

void Recorder::before_each_replay(const std::function<void()>& update) {
  update();
  if (graph_ == nullptr) return;
  graph_->add_planning([update] {
    update();
    return Status();
  });
}

Status Recorder::between_launches(GraphArrays arrays,
                                  const std::function<Status(Recorder&)>& call) {
  const auto run = [&executor = executor_, call] {
    Recorder at_once(executor, nullptr);
    return call(at_once);
  };
  if (graph_ == nullptr) return run();
  graph_->add_call(std::move(arrays), run);
  return {};
}

}  // namespace tilewright::ggml
