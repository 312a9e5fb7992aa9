/* The device's one queue of work, its events and its graphs.

   Values are computed at once, but the host can see them only through copies, and those land late: the device is
   `lag` launches behind, until the host waits for it or has launched nothing for a moment. An assert takes effect
   when the device gets to it. Nothing behind it ever lands, and from then on every call fails. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "queue.h"

enum { USUAL_LAG = 100, IDLE_MICROSECONDS = 40000 };

/* With no target, `data` is the text of an assert. */
struct landing { long tick; void *target; size_t size; struct landing *next; char data[]; };
/* With no target, the Python half computes node number `size`. With no source, `byte` is written. */
struct node { void *target; const void *source; size_t size; int byte; struct node *next; };
struct graph { struct node *first, **end; };

__thread struct thread this_thread;
long sim_launched, sim_finished, sim_waits, sim_capturing;
long sim_lag = -1;  /* until it is read from the environment */
long sim_is_held;   /* a test keeps the device from catching up by itself */
long sim_asserted;  /* an assert is in the queue, or has been reached */
void (*sim_compute_node)(long);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct landing *first, **end = &first;
static struct graph *captured;
static long captures;
static int has_failed;

struct thread *sim_thread(void) { return &this_thread; }

int fail_with(int error) { return this_thread.error = error; }

static int status(void) { return has_failed ? ASSERTED : OK; }

int sim_run_until(long tick) {
    pthread_mutex_lock(&lock);
    while (!has_failed && first && first->tick <= tick) {
        struct landing *landing = first;
        if (landing->target) memcpy(landing->target, landing->data, landing->size);
        else has_failed = write(STDERR_FILENO, landing->data, landing->size) | 1;
        if (!(first = landing->next)) end = &first;
        free(landing);
    }
    if (tick > sim_finished) sim_finished = tick;
    pthread_mutex_unlock(&lock);
    return status();
}

/* A new context, for the next test in the same process. */
void sim_reset(void) {
    pthread_mutex_lock(&lock);
    for (struct landing *next; first; first = next) next = first->next, free(first);
    end = &first, sim_finished = sim_launched, has_failed = sim_asserted = this_thread.error = 0;
    pthread_mutex_unlock(&lock);
}

static void *catch_up_when_idle(void *unused) {
    for (;;) {
        long before = sim_launched;
        usleep(IDLE_MICROSECONDS);
        if (before == sim_launched && !sim_is_held) sim_run_until(before);
    }
    return unused;
}

static void start(void) {
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING"), *lag = getenv("SIMULATED_GPU_LAG");
    if (sim_lag < 0) sim_lag = blocking && *blocking == '1' ? 0 : lag ? atol(lag) : USUAL_LAG;
    pthread_t thread;
    pthread_create(&thread, NULL, catch_up_when_idle, NULL);
}

static int enqueue(struct landing *landing) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    pthread_mutex_lock(&lock);
    long tick = ++sim_launched;
    if (landing) {
        landing->tick = tick;
        *end = landing;
        end = &landing->next;
    }
    pthread_mutex_unlock(&lock);
    return sim_run_until(tick - sim_lag);
}

static struct landing *landing_of(void *target, const void *data, size_t size) {
    struct landing *landing = malloc(sizeof *landing + size);
    *landing = (struct landing){.target = target, .size = size};
    memcpy(landing->data, data, size);
    return landing;
}

int queue_work(void) { return sim_capturing ? status() : enqueue(NULL); }

int queue_copy_to_host(void *target, const void *source, size_t size) {
    return enqueue(sim_asserted ? NULL : landing_of(target, source, size));
}

void sim_assert(const char *text) {
    if (!sim_asserted++) enqueue(landing_of(NULL, text, strlen(text)));
}

static int wait_until(long tick) {
    sim_waits++;
    return sim_capturing ? fail_with(NOT_WHILE_CAPTURING) : sim_run_until(tick);
}

int wait_for_device(void) { return wait_until(sim_launched); }

/* Kernels */

static int launch(void) {
    if (!this_thread.depth) return fail_with(NOT_SUPPORTED);
    this_thread.launches++;
    return queue_work();
}

int cudaLaunchKernel() { return launch(); }
int cudaLaunchKernelExC() { return launch(); }
int __cudaLaunchKernel() { return launch(); }
int cuLaunchKernel() { return launch(); }
int cuLaunchCooperativeKernel() { return launch(); }

/* These would compute behind our back. Their op fails, and the Python half then knows that it is its turn. */
#define NO_LIBRARY(name) int name() { this_thread.launches++; return 1; }
NO_LIBRARY(cublasCreate_v2) NO_LIBRARY(cublasLtCreate) NO_LIBRARY(cufftCreate) NO_LIBRARY(cusparseCreate)
NO_LIBRARY(cusolverDnCreate) NO_LIBRARY(cudnnCreate)

int cudaPeekAtLastError(void) { return has_failed ? ASSERTED : this_thread.error; }

int cudaGetLastError(void) {
    int error = cudaPeekAtLastError();
    this_thread.error = OK;
    return error;
}

/* Streams and events. An event is the tick at which it was recorded. */

static int is_reached(long tick) { return has_failed ? ASSERTED : tick <= sim_finished ? OK : NOT_READY; }

MAKES_HANDLE(cudaStreamCreate) MAKES_HANDLE(cudaStreamCreateWithFlags) MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate) MAKES_HANDLE(cudaEventCreateWithFlags)
SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -5; return OK; }
int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return OK; }
int cudaStreamQuery() { return is_reached(sim_launched); }
int cudaStreamWaitEvent() { return status(); }
int cudaStreamSynchronize() { return wait_for_device(); }
int cudaDeviceSynchronize() { return wait_for_device(); }
int cudaEventRecord(long *event) { *event = sim_launched; return status(); }
int cudaEventRecordWithFlags(long *event) { return cudaEventRecord(event); }
int cudaEventQuery(long *event) { return is_reached(*event); }
int cudaEventSynchronize(long *event) { return wait_until(*event); }
int cudaEventElapsedTime(float *ms, long *from, long *to) { *ms = (*to - *from) * 0.005f; return status(); }
int cudaEventDestroy(long *event) { free(event); return OK; }

/* Graphs. Every stream but the default one is taken to be part of a capture. */

void record_in_graph(void *target, const void *source, size_t size, int byte) {
    struct node *node = malloc(sizeof *node);
    *node = (struct node){target, source, size, byte};
    *captured->end = node;
    captured->end = &node->next;
}

void sim_record_node(long number) { record_in_graph(NULL, NULL, number, 0); }

int cudaStreamBeginCapture() {
    captured = calloc(1, sizeof *captured);
    captured->end = &captured->first;
    sim_capturing = ++captures;
    return status();
}

int cudaStreamEndCapture(void *stream, struct graph **graph) { *graph = captured, sim_capturing = 0; return status(); }
int cudaStreamIsCapturing(void *stream, int *is_capturing) { *is_capturing = stream && sim_capturing; return OK; }

int cudaStreamGetCaptureInfo(void *stream, int *is_capturing, long *id, struct graph **graph) {
    if (id) *id = captures;
    if (graph) *graph = captured;
    return cudaStreamIsCapturing(stream, is_capturing);
}

int cudaGraphGetNodes(struct graph *graph, void *nodes, size_t *count) { *count = graph->first != NULL; return OK; }
int cudaGraphInstantiateWithFlags(struct graph **runnable, struct graph *graph) { *runnable = graph; return OK; }
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy)

int cudaMemcpyAsync(void *target, const void *source, size_t size);

int cudaGraphLaunch(struct graph *graph) {
    for (struct node *node = graph->first; node && !sim_asserted; node = node->next) {
        if (!node->target) sim_compute_node(node->size);
        else if (node->source) cudaMemcpyAsync(node->target, node->source, node->size);
        else memset(node->target, node->byte, node->size);
    }
    return this_thread.error ? this_thread.error : queue_work();
}
