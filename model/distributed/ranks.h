/* The process group of data-parallel training (DDP), and collectives on small host values. Every rank makes these calls
 * in the same order. With NULL, or before ranks_join, there is one rank and they do nothing.
 *
 * A watchdog ends a rank that waits longer than `timeout_s` for the others, with a message. */
#pragma once

#include "base/memory.h"
#include "kernels/collectives.h"
#include "model/distributed/launch.h"

/* Each FSDP slot has an event for its weights, and one for its gradients. */
enum { EVENT_WEIGHTS = 0, EVENT_GRADIENTS = 2, EVENT_OTHER = 4 };

/* The caller sets `launch` and `timeout_s`, and zeroes the rest. */
typedef struct {
    Launch launch;
    int64_t timeout_s;

    Backend *backend;
    Collectives *collectives;
    void *buffer;  /* on the device, for the host's values */
    bool stepping; /* the watchdog runs between calls too, since any op may then be waiting for a collective */
    bool echoes;   /* its error is one that rank 0 prints */
} Ranks;

static inline int ranks_count(const Ranks *ranks) { return ranks ? ranks->launch.ranks : 1; }
static inline int ranks_rank(const Ranks *ranks) { return ranks ? ranks->launch.rank : 0; }

/* GPU ranks hold their rendezvous in the folder `shared`, which rank 0 must have made. */
bool ranks_join(Ranks *ranks, Backend *backend, const char *shared, Error *err);
/* The last call, while the back end is open. Prints the error, if there is one, and gives the job's exit status. */
int ranks_leave(Ranks *ranks, Error *err);

/* All get rank 0's bytes. */
void ranks_broadcast(Ranks *ranks, void *bytes, size_t size);
/* All get each rank's bytes, in the ranks' order, in place of their own. */
void ranks_all_gather(Ranks *ranks, Text *bytes);
/* An all-reduce, in place. The sums are exact up to 2^53. */
void ranks_sum(Ranks *ranks, double *values, int64_t count);
int64_t ranks_min(Ranks *ranks, int64_t value);
double ranks_max(Ranks *ranks, double value);
/* Whether none has failed. If one has, all get its error, unless they have their own. */
bool ranks_sync_error(Ranks *ranks, Error *err);
