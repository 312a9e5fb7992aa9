/* NCCL's entry points. They pass their arguments on to nccl.py, as words. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#include "queue.h"

typedef struct { char text[128]; } Id;

int (*sim_nccl)(const char *name, const long *arguments);

#define PASSES_ON(name) \
    int name(long a, long b, long c, long d, long e, long f, long g) { \
        return sim_nccl(#name, (long[]){a, b, c, d, e, f, g}); \
    }
PASSES_ON(ncclAllReduce) PASSES_ON(ncclReduce) PASSES_ON(ncclBroadcast) PASSES_ON(ncclBcast) PASSES_ON(ncclAllGather)
PASSES_ON(ncclReduceScatter) PASSES_ON(ncclAlltoAll) PASSES_ON(ncclSend) PASSES_ON(ncclRecv) PASSES_ON(ncclGroupStart)
PASSES_ON(ncclGroupEnd) PASSES_ON(ncclCommSplit) PASSES_ON(ncclCommCount) PASSES_ON(ncclCommUserRank)
PASSES_ON(ncclRedOpCreatePreMulSum) PASSES_ON(ncclCommInitAll)
SUCCEEDS(ncclRedOpDestroy) SUCCEEDS(ncclCommAbort) SUCCEEDS(ncclCommFinalize) SUCCEEDS(ncclCommDestroy)

int ncclCommGetAsyncError(void *communicator, int *error) { return *error = OK; }

int ncclGetUniqueId(Id *id) {
    unsigned long number;
    if (getrandom(&number, sizeof number, 0) < 0) return 1;
    snprintf(id->text, sizeof id->text, "%lx", number);
    return OK;
}

int ncclCommInitRank(void *communicator, int size, Id id, int rank) {
    return sim_nccl("ncclCommInitRank", (long[7]){(long)communicator, size, (long)id.text, rank});
}

int ncclCommInitRankConfig(void *communicator, int size, Id id, int rank) {
    return ncclCommInitRank(communicator, size, id, rank);
}
