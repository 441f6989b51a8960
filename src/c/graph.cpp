#include "tilewright/device/graph.hpp"

#include "call.hpp"

using tw::detail::Arguments;
using tw::detail::call_from_c;

struct tw_graph {
  tw::Graph value;
};

namespace {

tw_status with_graph(tw_graph* graph, tw::FunctionRef<tw::Status(tw::Graph&)> use) {
  return call_from_c([&](Arguments& given) {
    return given.require("graph", graph) ? use(graph->value) : given.status();
  });
}

}  // namespace

tw_status tw_graph_create(tw_graph** graph) {
  return call_from_c([&](Arguments& given) {
    if (given.require("graph", graph)) {
      *graph = nullptr;
      *graph = new tw_graph();
    }
    return given.status();
  });
}

tw_status tw_graph_begin(tw_graph* graph) {
  return with_graph(graph, [](tw::Graph& own) { return own.begin(); });
}

tw_status tw_graph_end(tw_graph* graph) {
  return with_graph(graph, [](tw::Graph& own) { return own.end(); });
}

tw_status tw_graph_replay(tw_graph* graph) {
  return with_graph(graph, [](tw::Graph& own) { return own.replay(); });
}

void tw_graph_free(tw_graph* graph) { delete graph; }
