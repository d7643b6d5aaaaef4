/* --teacher: a second model, which is frozen, and lies on the student's device. */
#pragma once

#include "cli/train/settings.h"

/* Starts zeroed, and must not move. */
typedef struct {
    SetupArgs args;
    Setup setup;
    Model model;
} Teacher;

/* Once the student's device is open, and before its model is. It loads nothing. End with teacher_close, whatever
 * happens. */
bool teacher_open(Teacher *teacher, const Setup *student, const TrainArgs *args, Error *err);
void teacher_close(Teacher *teacher);
void teacher_note(const Teacher *teacher);

/* Once the student's tokenizer is open: fails unless the two have the same tokens, and lowers the limits on what is
 * read to what the teacher takes too. */
bool teacher_limit_reading(Teacher *teacher, const Setup *student, EncodeContext *encoder, int32_t *context,
                           Error *err);
/* Fails unless it can read the data as the student does. */
bool teacher_check_data(const Teacher *teacher, const Setup *student, const Dataset *data, Error *err);
