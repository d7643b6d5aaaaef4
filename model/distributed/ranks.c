#include "model/distributed/ranks.h"

#include "base/interrupt.h"
#include "base/memory.h"
#include "base/options.h"
#include "model/distributed/rendezvous.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { BUFFER_BYTES = MAX_RANKS * sizeof(double) };

static bool is_joined(const Ranks *ranks) { return ranks && ranks->collectives; }

/* ---- The watchdog ---- */

static char timeout_message[512];

static void on_timeout(int number UNUSED) {
    (void)!write(STDERR_FILENO, timeout_message, strlen(timeout_message));
    _exit(1);
}

static void set_timeout_message(const Ranks *ranks, const char *cause) {
    snprintf(timeout_message, sizeof timeout_message,
             "%.100s: rank %d: gave up on the other ranks after %d s (--rank-timeout): %s\n",
             program_invocation_short_name, ranks->launch.rank, (int)ranks->timeout_s, cause);
    signal(SIGALRM, on_timeout);
}

static void start_waiting(const Ranks *ranks) { alarm(ranks->timeout_s); }
static void stop_waiting(const Ranks *ranks) { alarm(ranks->stepping ? ranks->timeout_s : 0); }

/* ---- Messages ---- */

static void upload_message(Ranks *ranks, const void *bytes, size_t size) {
    REQUIRE(size <= BUFFER_BYTES);
    start_waiting(ranks);
    RUN(ranks->backend, upload, ranks->buffer, bytes, size);
}

static void await_message(Ranks *ranks, void *bytes, size_t size) {
    ranks->collectives->wait(ranks->collectives, EVENT_OTHER);
    RUN(ranks->backend, download, bytes, ranks->buffer, size);
    stop_waiting(ranks);
}

static void broadcast_from(Ranks *ranks, int root, void *bytes, size_t size) {
    for (size_t at = 0, part; at < size; at += part) {
        part = MIN(size - at, (size_t)BUFFER_BYTES);
        upload_message(ranks, (char *)bytes + at, part);
        Share message = {
            .data = ranks->buffer, .count = ceil_div((int64_t)part, sizeof(float)), .type = F32, .owner = root};
        ranks->collectives->all_gather(ranks->collectives, &message, 1, EVENT_OTHER);
        await_message(ranks, (char *)bytes + at, part);
    }
}

void ranks_broadcast(Ranks *ranks, void *bytes, size_t size) {
    if (is_joined(ranks)) broadcast_from(ranks, 0, bytes, size);
}

void ranks_all_gather(Ranks *ranks, Text *bytes) {
    if (!is_joined(ranks)) return;
    Text all = {0};
    for (int root = 0; root < ranks->launch.ranks; root++) {
        size_t size = bytes->count;
        broadcast_from(ranks, root, &size, sizeof size);
        RESERVE(&all, size);
        if (root == ranks->launch.rank && size) memcpy(all.at + all.count, bytes->at, size);
        broadcast_from(ranks, root, all.at + all.count, size);
        all.count += size;
    }
    text_append(&all, "", 0);
    free(bytes->at);
    *bytes = all;
}

void ranks_sum(Ranks *ranks, double *values, int64_t count) {
    for (int64_t at = 0, part; is_joined(ranks) && at < count; at += part) {
        part = MIN(count - at, (int64_t)(BUFFER_BYTES / sizeof *values));
        upload_message(ranks, values + at, part * sizeof *values);
        ranks->collectives->all_reduce(ranks->collectives, ranks->buffer, (int)part, EVENT_OTHER);
        await_message(ranks, values + at, part * sizeof *values);
    }
}

double ranks_max(Ranks *ranks, double value) {
    if (!is_joined(ranks)) return value;
    double *values = NEW(double, ranks->launch.ranks);
    values[ranks->launch.rank] = value;
    ranks_sum(ranks, values, ranks->launch.ranks);
    for (int rank = 0; rank < ranks->launch.ranks; rank++) value = MAX(value, values[rank]);
    free(values);
    return value;
}

int64_t ranks_min(Ranks *ranks, int64_t value) { return -(int64_t)ranks_max(ranks, -(double)value); }

static void name_rank(Error *err, int rank) {
    SCOPED char *name = formatted("rank %d", rank);
    if (rank) fail_within(err, name, 0);
}

bool ranks_sync_error(Ranks *ranks, Error *err) {
    if (!is_joined(ranks)) return !failed(err);
    int own = ranks->launch.rank, first = (int)ranks_min(ranks, failed(err) ? own : MAX_RANKS);
    if (first == MAX_RANKS) return true;
    Error shared = *err;
    broadcast_from(ranks, first, &shared, sizeof shared);
    if (failed(err) && strcmp(err->message, shared.message) != 0) return false;
    *err = shared;
    name_rank(err, first);
    ranks->echoes = own != 0;
    return false;
}

/* ---- Joining and leaving ---- */

static Collectives *join_nccl(const Launch *launch, Backend *backend, const char *shared, Error *err) {
    NcclId id;
    const Nccl *nccl = nccl_load(err); /* before any rank waits for another */
    if (!nccl) return NULL;
    if (launch->rank ? !rendezvous_fetch(shared, launch->rank, launch->ranks, &id, err)
                     : !nccl->make_id(&id, err) || !rendezvous_publish(shared, launch->ranks, &id, err))
        return NULL;
    Collectives *collectives = nccl->join(backend, &id, launch->rank, launch->ranks, err);
    if (!launch->rank) rendezvous_end(shared, err);
    return collectives;
}

bool ranks_join(Ranks *ranks, Backend *backend, const char *shared, Error *err) {
    const Launch *launch = &ranks->launch;
    if (launch->ranks == 1) return true;
    bool uses_mpi = backend->device.host_memory;
    if (uses_mpi && !launch->by_mpirun)
        return fail(err, NULL, 0, "the device is the CPU, and CPU ranks must be started by mpirun, that of Open MPI");
    ranks->backend = backend;
    if (!(ranks->buffer = backend->ops->reserve(backend, BUFFER_BYTES)))
        return fail(err, NULL, 0, "%s has no free memory", backend->device.name);
    set_timeout_message(ranks, "not all have started, or they do not see the same --out");
    start_waiting(ranks);
    ranks->collectives =
        uses_mpi ? collectives_mpi(launch->rank, launch->ranks, err) : join_nccl(launch, backend, shared, err);
    stop_waiting(ranks);
    set_timeout_message(ranks, "one has died or stalled");
    return ranks_sync_error(ranks, err);
}

/* A launcher kills the rest when one exits with an error, so none exits before all have printed theirs. */
int ranks_leave(Ranks *ranks, Error *err) {
    ranks->stepping = false;
    ranks_sync_error(ranks, err);
    if (failed(err)) name_rank(err, ranks->launch.rank);
    int status = !failed(err) ? interrupt_pending() : ranks->echoes ? 1 : exit_status(err);
    status = -(int)ranks_min(ranks, -status);
    if (ranks->collectives) {
        start_waiting(ranks);
        ranks->collectives->close(ranks->collectives);
        stop_waiting(ranks);
    }
    if (ranks->buffer) RUN(ranks->backend, release, ranks->buffer, BUFFER_BYTES);
    return status;
}
