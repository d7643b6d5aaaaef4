#include "base/coprocess.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

enum { READ_BYTES = 1 << 16, GRACE_MS = 2000, GRACE_STEP_MS = 5 };

/* It gets back the default for the signals that we ignore. Gives an errno, or 0. */
static int spawn(pid_t *pid, const char *command, int input, int output) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    sigset_t ignored;
    sigemptyset(&ignored);
    sigaddset(&ignored, SIGPIPE);
    sigaddset(&ignored, SIGXFSZ);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &ignored);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
    int failure =
        posix_spawn(pid, "/bin/sh", &actions, &attributes, (char *[]){"sh", "-c", (char *)command, NULL}, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

static void close_end(int *end) {
    if (*end != NONE) close(*end);
    *end = NONE;
}

bool coprocess_start(Coprocess *p, const char *command, Error *err) {
    int to[2] = {NONE, NONE}, from[2] = {NONE, NONE};
    pid_t pid = 0;
    int failure = pipe2(to, O_CLOEXEC) || pipe2(from, O_CLOEXEC) ? errno : spawn(&pid, command, to[0], from[1]);
    close_end(&to[0]);
    close_end(&from[1]);
    if (failure) {
        close_end(&to[1]);
        close_end(&from[0]);
        errno = failure;
        return fail_system(err, "/bin/sh", "start");
    }
    *p = (Coprocess){.pid = pid, .input = to[1], .output = from[0]};
    fcntl(p->input, F_SETFL, O_NONBLOCK);
    fcntl(p->output, F_SETFL, O_NONBLOCK);
    return true;
}

/* The shell is reaped last, so that its number still names its group. */
char *coprocess_stop(Coprocess *p) {
    if (!p->pid) return NULL;
    close_end(&p->input);
    siginfo_t end = {0};
    for (int waited = 0; waited < GRACE_MS; waited += GRACE_STEP_MS) {
        if (waitid(P_PID, p->pid, &end, WEXITED | WNOHANG | WNOWAIT) || end.si_pid) break;
        poll(NULL, 0, GRACE_STEP_MS);
    }
    kill(-p->pid, SIGKILL);
    waitpid(p->pid, NULL, 0);
    close_end(&p->output);
    free(p->unsent.at);
    free(p->received.at);
    *p = (Coprocess){0};
    if (!end.si_pid) return formatted("closed its output");
    return formatted(end.si_code == CLD_EXITED ? "exited with status %d" : "was killed by signal %d", end.si_status);
}

void coprocess_send(Coprocess *p, const char *line) { text_printf(&p->unsent, "%s\n", line); }

static bool is_passing(void) { return errno == EAGAIN || errno == EINTR; }

/* A command that no longer reads may still have lines for us. */
static void write_some(Coprocess *p) {
    ssize_t size = write(p->input, p->unsent.at + p->sent, p->unsent.count - p->sent);
    if (size < 0 && !is_passing()) close_end(&p->input);
    p->sent += MAX(size, 0);
    if (p->sent == p->unsent.count) p->sent = p->unsent.count = 0;
}

static void read_some(Coprocess *p) {
    RESERVE(&p->received, READ_BYTES);
    p->received.count -= p->taken;
    memmove(p->received.at, p->received.at + p->taken, p->received.count);
    p->taken = 0;
    ssize_t size = read(p->output, p->received.at + p->received.count, READ_BYTES);
    if (!size || (size < 0 && !is_passing())) close_end(&p->output);
    p->received.count += MAX(size, 0);
}

void coprocess_pump(Coprocess *p, double seconds) {
    struct pollfd ends[] = {{.fd = p->unsent.count ? p->input : NONE, .events = POLLOUT},
                            {.fd = p->output, .events = POLLIN}};
    if (poll(ends, COUNT(ends), (int)(1000 * seconds)) <= 0) return;
    if (ends[0].revents) write_some(p);
    if (ends[1].revents) read_some(p);
}

bool coprocess_take_line(Coprocess *p, Bytes *line) {
    if (!coprocess_unread_bytes(p)) return false;
    const char *start = p->received.at + p->taken, *end = memchr(start, '\n', coprocess_unread_bytes(p));
    if (!end) return false;
    *line = (Bytes){start, end - start};
    p->taken += line->size + 1;
    return true;
}
