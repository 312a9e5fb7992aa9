/* A stand-in for libnvidia-ml.so.1. Every call reads its answer from files under FOLDER; see nvml.py. */
#include <glob.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef uintptr_t Device; /* the GPU's index plus 1; for a MIG instance, plus (slot + 1) << 8 */
typedef struct { Device device; long offset; } EventSet;
typedef struct { Device device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { uint32_t id, scope; int64_t time, latency; unsigned type, result; u64 value; } Field;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;

enum { INSUFFICIENT_SIZE = 7, MAX_PROCESSES = 64 };
enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, GPU_IS_LOST = 15 };
enum { XID_EVENT = 8, UNSIGNED_INT = 1, UNSIGNED_LONG_LONG = 3, RECOVERY_ACTION = 230 };

/* Device 0 stands for the node as a whole. */
static FILE *open_entry(Device device, const char *prefix, const char *name) {
    char path[4096];
    if (device) snprintf(path, sizeof path, "%s/gpu%d/%s%s", FOLDER, (int)(device & 255) - 1, prefix, name);
    else snprintf(path, sizeof path, "%s/%s%s", FOLDER, prefix, name);
    return fopen(path, "re");
}

static u64 entry(Device device, const char *prefix, const char *name) {
    u64 number = 0;
    FILE *file = open_entry(device, prefix, name);
    if (!file) return 0;
    if (fscanf(file, "%llu", &number) != 1) number = 0;
    fclose(file);
    return number;
}

static u64 value(Device device, const char *name) { return entry(device, "", name); }

static int text(Device device, const char *name, char *out, unsigned size) {
    FILE *file = open_entry(device, "", name);
    if (!file) return NOT_FOUND;
    int result = fgets(out, size, file) ? OK : NOT_FOUND;
    fclose(file);
    return result;
}

static int scripted(Device device, const char *function) {
    while (entry(0, "hang.", function) || entry(device, "hang.", function)) usleep(10000);
    int code = entry(0, "fail.", function);
    return code ? code : (int)entry(device, "fail.", function);
}

#define ENTER_AS(device, function) do { \
        int code = scripted(device, function); \
        if (code) return code; \
        if (value(device, "lost")) return GPU_IS_LOST; \
    } while (0)
#define ENTER(device) ENTER_AS(device, __func__)
#define GETTER(function, type, name) \
    int function(Device device, type *out) { ENTER(device); *out = value(device, name); return OK; }

const char *nvmlErrorString(int code) { (void)code; return "scripted error"; }
int nvmlInitWithFlags(unsigned flags) { (void)flags; ENTER_AS(0, "nvmlInit"); return OK; }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { ENTER(0); return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { ENTER(0); return text(0, "driver", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) { ENTER_AS(0, "nvmlDeviceGetCount"); *out = value(0, "count"); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) {
    if (index >= value(0, "count")) return INVALID_ARGUMENT;
    ENTER_AS(index + 1, "nvmlDeviceGetHandleByIndex");
    *out = index + 1;
    return OK;
}

int nvmlDeviceGetName(Device device, char *out, unsigned size) { ENTER(device); return text(device, "name", out, size); }

int nvmlDeviceGetUUID(Device device, char *out, unsigned size) {
    ENTER(device);
    return text(device, device >> 8 ? "mig_uuid" : "uuid", out, size);
}

GETTER(nvmlDeviceGetPowerUsage, unsigned, "power")
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, "power_limit")
GETTER(nvmlDeviceGetPcieReplayCounter, unsigned, "pcie_replays")
GETTER(nvmlDeviceGetCurrentClocksEventReasons, u64, "throttle_bits")
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, u64, "throttle_bits")
GETTER(nvmlDeviceGetSupportedEventTypes, u64, "event_types")

int nvmlDeviceGetUtilizationRates(Device device, unsigned out[2]) {
    ENTER(device);
    out[0] = value(device, "utilization");
    out[1] = value(device, "memory_utilization");
    return OK;
}

/* The live ones. Each process on the simulated GPU keeps a file with the bytes that it holds. */
static unsigned list_processes(Device device, Process found[MAX_PROCESSES]) {
    char pattern[4096];
    glob_t files = {0};
    unsigned count = 0;
    snprintf(pattern, sizeof pattern, "%s/gpu%d/process.*", FOLDER, (int)(device & 255) - 1);
    glob(pattern, 0, NULL, &files);
    for (size_t at = 0; at < files.gl_pathc && count < MAX_PROCESSES; at++) {
        const char *name = strrchr(files.gl_pathv[at], '/') + 1;
        int pid = atoi(name + strlen("process."));
        if (kill(pid, 0) == 0) found[count++] = (Process){pid, value(device, name), ~0u, ~0u};
    }
    globfree(&files);
    return count;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *out) {
    Process found[MAX_PROCESSES];
    ENTER(device);
    unsigned room = *count;
    if ((*count = list_processes(device, found)) > room) return INSUFFICIENT_SIZE;
    memcpy(out, found, *count * sizeof *out);
    return OK;
}

/* torch wants these to exist before it words an out-of-memory error. */
#define LACKS(function) int function() { return NOT_SUPPORTED; }
LACKS(nvmlDeviceGetNvLinkRemoteDeviceType) LACKS(nvmlDeviceGetNvLinkRemotePciInfo_v2) LACKS(nvmlDeviceGetGpuFabricInfoV)
LACKS(nvmlSystemGetCudaDriverVersion_v2)

int nvmlDeviceGetComputeRunningProcesses(Device device, unsigned *count) { *count = 0; return OK; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Device *out) {
    return nvmlDeviceGetHandleByIndex_v2(strtoul(strchr(id, ':') + 1, NULL, 16), out);
}

int nvmlDeviceGetMemoryInfo(Device device, u64 out[3]) {
    Process found[MAX_PROCESSES];
    ENTER(device);
    out[0] = value(device, "memory_total");
    out[2] = value(device, "memory_used");
    for (unsigned at = list_processes(device, found); at--;) out[2] += found[at].memory;
    out[1] = out[0] - out[2];
    return OK;
}

/* There is no nvmlDeviceGetTemperatureV here, as in older drivers, so callers meet a missing symbol. */
int nvmlDeviceGetTemperature(Device device, unsigned sensor, unsigned *out) {
    ENTER(device);
    *out = value(device, "temperature");
    return sensor ? INVALID_ARGUMENT : OK;
}

int nvmlDeviceGetTotalEccErrors(Device device, unsigned uncorrected, unsigned aggregate, u64 *out) {
    ENTER(device);
    *out = value(device, uncorrected ? "ecc_uncorrected" : "ecc_corrected");
    return aggregate ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetRemappedRows(Device device, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
                              unsigned *failed) {
    ENTER(device);
    *corrected = value(device, "remapped_rows_corrected");
    *uncorrected = value(device, "remapped_rows_uncorrected");
    *pending = value(device, "remap_pending");
    *failed = value(device, "remap_failed");
    return OK;
}

int nvmlDeviceGetNvLinkState(Device device, unsigned link, unsigned *out) {
    ENTER(device);
    if (link >= value(device, "nvlinks")) return NOT_SUPPORTED;
    *out = link < value(device, "nvlinks_active");
    return OK;
}

/* All errors are on link 0. */
static u64 link_errors(Device device, unsigned link, unsigned counter) {
    static const char *names[] = {"nvlink_replay_errors", "nvlink_recovery_errors", "nvlink_crc_errors"};
    return link == 0 && counter < 3 ? value(device, names[counter]) : 0;
}

int nvmlDeviceGetNvLinkErrorCounter(Device device, unsigned link, unsigned counter, u64 *out) {
    ENTER(device);
    *out = link_errors(device, link, counter);
    return OK;
}

int nvmlDeviceGetFieldValues(Device device, int count, Field *fields) {
    ENTER(device);
    for (Field *field = fields; field < fields + count; field++) {
        if (field->id == RECOVERY_ACTION) {
            field->result = scripted(device, "recovery_action");
            field->type = UNSIGNED_INT; /* the rest of the union is not written */
            field->value = ~0ull << 32 | (field->result ? 1 : value(device, "recovery_code"));
            continue;
        }
        field->result = field->id >= 161 && field->id <= 163 ? OK : NOT_SUPPORTED;
        field->type = UNSIGNED_LONG_LONG;
        field->value = field->result ? ~0ull : link_errors(device, field->scope, field->id - 161);
    }
    return OK;
}

int nvmlDeviceGetMigMode(Device device, unsigned *current, unsigned *pending) {
    char uuid[96];
    ENTER(device);
    *current = *pending = text(device, "mig_uuid", uuid, sizeof uuid) == OK;
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *out) { ENTER(device); *out = 7; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned slot, Device *out) {
    ENTER(device);
    *out = device + ((slot + 1) << 8);
    return slot == 1 ? OK : NOT_FOUND;
}

int nvmlEventSetCreate(EventSet **out) { ENTER(0); *out = calloc(1, sizeof **out); return OK; }
int nvmlEventSetFree(EventSet *set) { ENTER(0); free(set); return OK; }

/* A set holds one GPU. As with the driver, events from before the registration are lost. */
int nvmlDeviceRegisterEvents(Device device, u64 types, EventSet *set) {
    ENTER(device);
    FILE *file = types == XID_EVENT && !set->device ? open_entry(device, "", "xids") : NULL;
    if (!file) return NOT_SUPPORTED;
    fseek(file, 0, SEEK_END);
    *set = (EventSet){device, ftell(file)};
    fclose(file);
    return OK;
}

int nvmlEventSetWait_v2(EventSet *set, Event *out, unsigned milliseconds) {
    int code = scripted(set->device, "nvmlEventSetWait"); /* a lost GPU still delivers its Xid 79 */
    if (code) return code;
    u64 xid;
    FILE *file = open_entry(set->device, "", "xids");
    int found = file && fseek(file, set->offset, SEEK_SET) == 0 && fscanf(file, "%llu", &xid) == 1;
    if (found) set->offset = ftell(file);
    if (file) fclose(file);
    if (!found) { usleep(milliseconds * 1000); return TIMEOUT; }
    *out = (Event){set->device, XID_EVENT, xid, ~0u, ~0u};
    return OK;
}
