#include "cli/train/samples.h"

#include "base/files.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

/* It may be large, so it is read from its end. A line that a kill has cut short is of a later step. */
static size_t size_up_to(Bytes text, int64_t step) {
    size_t end = text.size;
    while (end) {
        const char *before = memrchr(text.data, '\n', end - 1);
        size_t start = before ? before + 1 - text.data : 0;
        json_object *line = json_parse(text.data + start, end - start, NULL, 0, &(Error){0});
        bool stays =
            line && text.data[end - 1] == '\n' && json_is_integer(json_object_object_get(line, "step"), 1, step);
        json_object_put(line);
        if (stays) break;
        end = start;
    }
    return end;
}

static bool cut_back(const char *path, int64_t step, Error *err) {
    Mapping text;
    if (!file_map(&text, path, err)) return false;
    size_t size = size_up_to(text, step);
    file_unmap(&text);
    return !truncate(path, (off_t)size) || fail_system(err, path, "shorten");
}

/* Nothing is written through a link, so a linked file is copied first. */
static bool make_own(const char *folder, const char *path, Error *err) {
    struct stat status;
    if (lstat(path, &status) || (S_ISREG(status.st_mode) && status.st_nlink == 1)) return true;
    Staging staging = {.folder = folder};
    staging_copy(&staging, folder, SAMPLES_NAME, err);
    return staging_finish(&staging, err);
}

bool sample_log_open(SampleLog *log, const char *folder, int64_t step, Error *err) {
    SCOPED char *path = path_join(folder, SAMPLES_NAME);
    *log = (SampleLog){.folder = folder};
    if (step && file_exists_in(folder, SAMPLES_NAME)) {
        if (!make_own(folder, path, err) || !cut_back(path, step, err)) return false;
    } else if (unlink(path) && errno != ENOENT) {
        return fail_system(err, path, "replace");
    }
    return (log->lines = fopen(path, "ae")) || fail_system(err, path, "open");
}

bool sample_log_add(SampleLog *log, int64_t step, json_object *const *samples, size_t count, Error *err) {
    static const char *const keys[] = {"index", "prompt_ids",    "token_ids", "reasoning", "tool_calls",
                                       "text",  "finish_reason", "reward",    "rewards",   "advantage"};
    if (!log->lines) return true;
    for (size_t i = 0; i < count; i++) {
        json_object *line = json_object_new_object(), *value;
        json_put_integer(line, "step", step);
        for (size_t k = 0; k < COUNT(keys); k++)
            if (json_object_object_get_ex(samples[i], keys[k], &value))
                json_object_object_add(line, keys[k], json_object_get(value));
        fprintf(log->lines, "%s\n", json_one_line(line));
        json_object_put(line);
    }
    return !(fflush(log->lines) || ferror(log->lines)) || fail_system(err, log->folder, "write " SAMPLES_NAME);
}

bool sample_log_sync(SampleLog *log, Error *err) {
    return !log->lines || !fsync(fileno(log->lines)) || fail_system(err, log->folder, "write " SAMPLES_NAME);
}

void sample_log_close(SampleLog *log) {
    if (log->lines) fclose(log->lines);
    *log = (SampleLog){0};
}
