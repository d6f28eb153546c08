// Graphs, their executables, and the user objects that those keep alive.
#include "driver.h"

#include <thread>

using namespace emulator;

struct CUuserObject_st {
    void *argument;
    CUhostFn destroy;
};

struct CUgraphExec_st : CUgraph_st {};

CUresult cuUserObjectCreate(CUuserObject *object, void *argument, CUhostFn destroy, unsigned references,
                            unsigned flags) {
    REQUIRE(references == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    *object = new CUuserObject_st{argument, destroy};
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned references, unsigned flags) {
    ENTER;
    REQUIRE(references == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE);
    graph->owned.emplace_back(object, [](CUuserObject released) {
        std::thread(released->destroy, released->argument).join(); // which has no context, as the driver's has none
        delete released;
    });
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    *executable = new CUgraphExec_st{*graph};
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER;
    for (const auto &node : executable->nodes)
        enqueue(stream, node);
    return enqueue(stream, [kept_until_done = executable->owned] {});
}

CUresult cuGraphDestroy(CUgraph graph) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    delete graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    delete executable;
    return CUDA_SUCCESS;
}
