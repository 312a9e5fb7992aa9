/* The devices and their memory, which is the host's. NVML's stand-in is told how much of it this process holds. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <driver_types.h>

#include "queue.h"

enum { MAX_DEVICES = 16, HOST = -1 };
static const size_t CAPACITY = 80UL << 30;
static const unsigned FIRST_UUID = 0xA0C0FFEE; /* as in tests/support/nvml.py, like the rest of it below */

struct region { char *start; size_t size; int device; struct region *next; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;
static size_t used[MAX_DEVICES];
static int has_context[MAX_DEVICES], visible[MAX_DEVICES], visible_count = -1;
static __thread int current;

/* As in CUDA, the variable is read once, and a wrong entry ends the list. */
static int count(void) {
    if (visible_count >= 0) return visible_count;
    const char *installed = getenv("SIMULATED_GPU_COUNT"), *entry = getenv("CUDA_VISIBLE_DEVICES");
    int total = installed ? atoi(installed) : 1, found = 0;
    for (; !entry && found < total; found++) visible[found] = found;
    while (entry && found < total) {
        unsigned number;
        if (sscanf(entry, "GPU-%8x", &number) == 1) number -= FIRST_UUID;
        else if (sscanf(entry, "%u", &number) != 1) break;
        if (number >= (unsigned)total) break;
        visible[found++] = number;
        if ((entry = strchr(entry, ','))) entry++;
    }
    return visible_count = found;
}

/* A process that has only counted the devices may still fork a rank with others. */
static void forget_devices(void) { visible_count = -1; }
__attribute__((constructor)) static void at_load(void) { pthread_atfork(NULL, NULL, forget_devices); }

int cudaGetDeviceCount(int *devices) { return (*devices = count()) ? OK : fail_with(NO_DEVICE); }
int cudaGetDevice(int *device) { *device = current; return OK; }
int cudaDriverGetVersion(int *version) { *version = 13000; return OK; }
int cudaDeviceCanAccessPeer(int *can) { *can = 0; return OK; }

int cudaSetDevice(int device) {
    if (device < 0 || device >= count()) return fail_with(INVALID_DEVICE);
    has_context[current = device] = 1;
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = has_context[device];
    return OK;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    if (device < 0 || device >= count()) return fail_with(INVALID_DEVICE);
    *properties = (struct cudaDeviceProp){
        .name = "Simulated GPU", .major = 9, .totalGlobalMem = CAPACITY, .l2CacheSize = 50 << 20, .warpSize = 32,
        .uuid = {"....\x1b\x2c\x4d\x3e\x8f\x40\x5a\x6b\x7c\x8d\x9e\x0f"},
        .multiProcessorCount = 132, .maxBlocksPerMultiProcessor = 32, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10, .sharedMemPerMultiprocessor = 228 << 10,
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .pciBusID = visible[device],
    };
    unsigned big_endian = __builtin_bswap32(FIRST_UUID + visible[device]);
    memcpy(properties->uuid.bytes, &big_endian, sizeof big_endian);
    return OK;
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
        case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
        case cudaDevAttrMultiProcessorCount: *value = 132; break;
        case cudaDevAttrWarpSize: *value = 32; break;
        case cudaDevAttrMaxGridDimX: *value = 2147483647; break;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 227 << 10; break;
        default: *value = 1024;
    }
    return OK;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
    return OK;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return OK; }
void **__cudaRegisterFatBinary() { return calloc(1, sizeof(void *)); }
SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar) SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuModuleUnload)
MAKES_HANDLE(__cudaGetKernel) MAKES_HANDLE(cuCtxGetCurrent) MAKES_HANDLE(cuDevicePrimaryCtxRetain)
MAKES_HANDLE(cuModuleLoadData) MAKES_HANDLE(cuModuleGetFunction)

/* torch looks these up as it loads the driver. */
#define LACKS(name) int name() { return NOT_SUPPORTED; }
LACKS(cuDeviceGet) LACKS(cuDeviceGetAttribute) LACKS(cuFuncGetAttribute) LACKS(cuFuncSetCacheConfig)
LACKS(cuGetErrorString) LACKS(cuLinkAddData_v2) LACKS(cuLinkComplete) LACKS(cuLinkCreate_v2) LACKS(cuModuleLoad)
LACKS(cuModuleLoadDataEx) LACKS(cuOccupancyMaxActiveBlocksPerMultiprocessor) LACKS(cuPointerGetAttribute)
LACKS(cuTensorMapEncodeTiled)

static int unsupported() { return NOT_SUPPORTED; }

int cudaGetDriverEntryPointByVersion(const char *name, void **entry, unsigned version, long flags, int *status) {
    *entry = unsupported;
    return *status = OK;
}

/* Memory */

static void account(int device, long change) {
    char path[4096];
    used[device] += change;
    snprintf(path, sizeof path, "%s/gpu%d/process.%d", getenv("SIMULATED_GPU_MACHINE"), visible[device], getpid());
    FILE *file = fopen(path, "we"); /* a replay may be kept from it */
    if (!file) return;
    fprintf(file, "%zu", used[device]);
    fclose(file);
}

static int add_region(void *start, size_t size, int device) {
    struct region *region = malloc(sizeof *region);
    pthread_mutex_lock(&lock);
    *region = (struct region){start, size, device, regions};
    regions = region;
    if (device != HOST) account(device, size);
    pthread_mutex_unlock(&lock);
    return OK;
}

/* Its size is 0 if no region holds the address. */
static struct region find_region(const void *address, int removes) {
    struct region found = {0}, **link = &regions;
    pthread_mutex_lock(&lock);
    while (*link && (size_t)((const char *)address - (*link)->start) >= (*link)->size) link = &(*link)->next;
    if (*link) found = **link;
    if (*link && removes) {
        free(*link);
        *link = found.next;
        if (found.device != HOST) account(found.device, -found.size);
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static int allocate(void **start, size_t size, int device) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *start = mmap(NULL, size += !size, PROT_READ | PROT_WRITE, flags, -1, 0);
    return *start == MAP_FAILED ? fail_with(NO_MEMORY) : add_region(*start, size, device);
}

static int release(void *start) {
    int error = start ? wait_for_device() : OK;
    struct region region = find_region(start, 1);
    if (region.size) munmap(region.start, region.size);
    return error;
}

int cudaMalloc(void **start, size_t size) {
    has_context[current] = count() > 0;
    return size > CAPACITY - used[current] ? fail_with(NO_MEMORY) : allocate(start, size, current);
}

int cudaHostAlloc(void **start, size_t size) { return allocate(start, size, HOST); }
int cudaFree(void *start) { return release(start); }
int cudaFreeHost(void *start) { return release(start); }
int cudaHostRegister(void *start, size_t size) { return add_region(start, size, HOST); }

int cudaHostUnregister(void *start) {
    int error = wait_for_device();
    return find_region(start, 1).size ? error : fail_with(NOT_REGISTERED);
}

int cudaMemGetInfo(size_t *available, size_t *total) { *available = (*total = CAPACITY) - used[current]; return OK; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    struct region region = find_region(address, 0);
    int type = !region.size ? cudaMemoryTypeUnregistered : region.device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    *attributes = (struct cudaPointerAttributes){.type = type, .device = region.device == HOST ? 0 : region.device};
    return OK;
}

/* A copy to host memory that is not pinned waits for the device, as CUDA's does. */
int cudaMemcpyAsync(void *target, const void *source, size_t size) {
    if (!size) return OK;
    if (sim_capturing) return record_in_graph(target, source, size, 0), OK;
    struct region region = find_region(target, 0);
    if (region.size && region.device == HOST) return queue_copy_to_host(target, source, size);
    int error = region.size ? queue_work() : wait_for_device();
    if (!error) memmove(target, source, size);
    return error;
}

int cudaMemcpy(void *target, const void *source, size_t size) {
    return cudaMemcpyAsync(target, source, size) ?: wait_for_device();
}

int cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t size) {
    return cudaMemcpyAsync(target, source, size);
}

int cudaMemsetAsync(void *target, int byte, size_t size) {
    if (sim_capturing && size) record_in_graph(target, NULL, size, byte);
    else memset(target, byte, size);
    return queue_work();
}

int cudaMemset(void *target, int byte, size_t size) { return cudaMemsetAsync(target, byte, size); }
