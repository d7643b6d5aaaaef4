/* A shell command that runs beside us, and that we exchange lines with over its standard input and output. Neither side
 * can block the other, whatever the sizes. It has a process group of its own, so a Ctrl-C reaches only us. */
#pragma once

#include "base/bytes.h"
#include "base/error.h"
#include "base/memory.h"

#include <sys/types.h>

/* Starts zeroed. */
typedef struct {
    pid_t pid;
    int input, output; /* our ends of its two streams; NONE once closed */
    Text unsent, received;
    size_t sent, taken; /* bytes at the start of those that are done with */
} Coprocess;

bool coprocess_start(Coprocess *process, const char *command, Error *err);
/* Closes its input and gives it a moment to end, and then kills its group. Gives how it ended, such as "exited with
 * status 1"; release with free. NULL if it was not running. */
char *coprocess_stop(Coprocess *process);

/* Queues the text and a line feed. */
void coprocess_send(Coprocess *process, const char *line);
/* Writes and reads what can be, once either is possible or so many seconds have passed. */
void coprocess_pump(Coprocess *process, double seconds);
/* The next whole line that has come, without its line feed. It lasts until the next pump. */
bool coprocess_take_line(Coprocess *process, Bytes *line);
/* Of what has come since that. */
static inline size_t coprocess_unread_bytes(const Coprocess *process) {
    return process->received.count - process->taken;
}
static inline bool coprocess_has_ended(const Coprocess *process) { return process->output == NONE; }
