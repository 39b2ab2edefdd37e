/* A stand-in libnvidia-ml for the real pynvml binding. At each call it reads the file that STAND_IN_GPUS names:
 *
 *   card MINOR STATE         STATE is ok, mig (two instances), old (a driver without the _v3 calls), fenced, lost, or hang
 *   client CARD SLOT LIST PID BYTES LOCK
 *
 * A client is listed, in LIST (compute, graphics or mps), while any process holds a lock on the file LOCK. So it outlives
 * its PID for as long as a forked child does, as with the driver. BYTES is -1 when the size is not available.
 *
 * Two more states lack persistence mode. A drowsy card makes nvmlInit slow while it has no client, and a slow card
 * always does, as when another card of the machine is idle.
 *
 * A reserving card says how much of its memory the driver has. A unified one has no memory of its own, and is of
 * another model.
 *
 * DRIVER is the release to stand in for, such as 53554 for 535.54. It decides which functions exist, and how long a
 * record of a process list is.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, NO_FUNCTION = 13, LOST = 15 };
enum { WAKING_MICROSECONDS = 3300000 };
typedef struct {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
#if DRIVER >= 53543 && DRIVER <= 53586
    unsigned long long protected_bytes;
#endif
} Client;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;

/* A handle is 1 + 16 * card + (0 for the whole card, else 1 + its MIG slot). */
static int card_of(uintptr_t handle) { return (handle - 1) / 16; }
static int slot_of(uintptr_t handle) { return (int)((handle - 1) % 16) - 1; }

/* Root hands a user's reap only a few variables. The description lies beside the folder of the device files. */
static const char *description(void) {
    static char path[900];
    if (getenv("STAND_IN_GPUS")) return getenv("STAND_IN_GPUS");
    snprintf(path, sizeof path, "%s/../gpus", getenv("JOBTRACK_DEV_DIR"));
    return path;
}

static int describe(int card, unsigned *minor, char *state) {
    FILE *file = fopen(description(), "r");
    char line[1024], word[16];
    unsigned number;
    int count = 0;
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "card %u %15s", &number, word) == 2 && count++ == card) *minor = number, strcpy(state, word);
    fclose(file);
    return count;
}

static int is(int card, const char *wanted) {
    unsigned minor;
    char state[16] = "";
    describe(card, &minor, state);
    return strcmp(state, wanted) == 0;
}

static int is_locked(const char *path) {
    int fd = open(path, O_RDONLY), locked = fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) != 0;
    if (fd >= 0) close(fd);
    return locked;
}

static int list(uintptr_t handle, const char *wanted, unsigned *count, Client *clients) {
    while (is(card_of(handle), "hang")) usleep(10000);
    if (is(card_of(handle), "mig") && slot_of(handle) < 0) return NO_PERMISSION;
    FILE *file = fopen(description(), "r");
    char line[1024], kind[16], lock[900];
    unsigned found = 0, pid;
    int card, slot;
    long long bytes;
    if (clients) memset(clients, 0, *count * sizeof *clients); /* A driver may use all the room that it is promised. */
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "client %d %d %15s %u %lld %899s", &card, &slot, kind, &pid, &bytes, lock) != 6) continue;
        if (card != card_of(handle) || slot != slot_of(handle) || (wanted && strcmp(kind, wanted)) || !is_locked(lock)) continue;
        if (found < *count) clients[found] = (Client){pid, bytes, 0, 0};
        found++;
    }
    fclose(file);
    int fits = found <= *count;
    *count = found;
    return fits ? OK : TOO_SMALL;
}

static int has_to_wake(int card) {
    unsigned none = 0;
    return is(card, "slow") || (is(card, "drowsy") && list(1 + 16 * card, NULL, &none, NULL) == OK);
}

int nvmlInitWithFlags(unsigned flags) {
    char path[1024];
    snprintf(path, sizeof path, "%s.loaded", description());
    close(creat(path, 0666));
    for (int card = 0; card < describe(-1, NULL, NULL); card++)
        if (has_to_wake(card)) usleep(WAKING_MICROSECONDS);
    return OK;
}
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = describe(-1, NULL, NULL), OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned card, uintptr_t *handle) { return is(card, "fenced") ? NO_PERMISSION : is(card, "lost") ? LOST : (*handle = 1 + 16 * card, OK); }
int nvmlDeviceGetMinorNumber(uintptr_t handle, unsigned *minor) { char state[16]; return describe(card_of(handle), minor, state), OK; }
int nvmlDeviceGetUUID(uintptr_t handle, char *uuid, unsigned size) { return snprintf(uuid, size, "%s-%d%xabc-def", slot_of(handle) < 0 ? "GPU" : "MIG", card_of(handle), slot_of(handle) + 1), OK; }
int nvmlDeviceGetName(uintptr_t handle, char *name, unsigned size) { return snprintf(name, size, is(card_of(handle), "unified") ? "GB10" : "H100"), OK; }
int nvmlDeviceGetMemoryInfo_v2(uintptr_t handle, Memory2 *memory) { return is(card_of(handle), "reserving") ? (memory->reserved = 476ULL << 20, OK) : NO_FUNCTION; }
int nvmlDeviceGetMigMode(uintptr_t handle, unsigned *now, unsigned *next) { return is(card_of(handle), "mig") ? (*now = *next = 1, OK) : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(uintptr_t handle, unsigned *count) { return *count = 7, OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(uintptr_t handle, unsigned slot, uintptr_t *part) { return slot < 2 ? (*part = handle + 1 + slot, OK) : NOT_FOUND; }
int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned *count, Client *clients) { return is(card_of(handle), "old") ? NO_FUNCTION : list(handle, "compute", count, clients); }
int nvmlDeviceGetComputeRunningProcesses_v2(uintptr_t handle, unsigned *count, Client *clients) { return list(handle, "compute", count, clients); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(uintptr_t handle, unsigned *count, Client *clients) { return list(handle, "graphics", count, clients); }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(uintptr_t handle, unsigned *count, Client *clients) { return list(handle, "mps", count, clients); }
#if DRIVER >= 53543
int nvmlDeviceGetConfComputeMemSizeInfo(void) { return NOT_SUPPORTED; }
#endif
#if DRIVER > 53586
int nvmlDeviceGetRunningProcessDetailList(void) { return NOT_SUPPORTED; }
#endif

int nvmlDeviceGetMemoryInfo(uintptr_t handle, Memory *memory) {
    if (is(card_of(handle), "unified")) return NOT_SUPPORTED;
    Client clients[64];
    unsigned count = 64;
    int code = list(handle, NULL, &count, clients);
    *memory = (Memory){80ULL << 30, 0, 480ULL << 20}; /* An idle card is not at zero. */
    for (unsigned index = 0; code == OK && index < count; index++)
        if (clients[index].bytes != -1ULL) memory->used += clients[index].bytes;
    return code;
}
