/* What the parts of the stand-in runtime share. */
#include <stddef.h>

enum { OK = 0, INVALID_VALUE = 1, NO_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_READY = 600 };
enum { ASSERTED = 710, NOT_REGISTERED = 713, NOT_SUPPORTED = 801, NOT_WHILE_CAPTURING = 900 };

/* The Python half reads and writes this. Its layout is repeated in runtime.py. */
struct thread {
    long depth;    /* ops that Python is simulating: a kernel outside them would leave garbage */
    long launches; /* by the innermost of them */
    long error;    /* for cudaGetLastError */
};
extern __thread struct thread this_thread;
extern long sim_capturing;

int fail_with(int error);
int wait_for_device(void);
int queue_work(void);
int queue_copy_to_host(void *target, const void *source, size_t size);
void record_in_graph(void *target, const void *source, size_t size, int byte);

#define SUCCEEDS(name) int name() { return OK; }
#define MAKES_HANDLE(name) int name(void **handle) { *handle = calloc(1, 16); return OK; }
