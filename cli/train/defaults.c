#include "cli/train/defaults.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SAMPLES_IN_STEP = 32 };

static double clamp(double x, double lo, double hi) { return MIN(MAX(x, lo), hi); }

/* So that the rate which a run prints and records is the very one that it uses. */
static double in_two_digits(double x) {
    char text[32];
    snprintf(text, sizeof text, "%.1e", x);
    return strtod(text, NULL);
}

/* Weights that start at random, where one pass over much data is the custom. */
static Defaults pretraining(Job job) {
    double lr = job.lora_alpha ? 2e-4 : !job.from_scratch ? 2e-5 : job.muon ? 3e-3 : 6e-4;
    return (Defaults){.batch_size = 16, .epochs = 1, .lr = lr, .warmup_share = 0.03};
}

static Defaults fine_tuning(Job job) {
    double n = (double)job.examples;
    /* A small set needs steps more than it needs smooth gradients, and LoRA suffers from batches above 32. */
    double batch_size = clamp(exp2(round(log2(sqrt(n) / 2))), 4, 32);
    if (job.group_size) batch_size = ceil(SAMPLES_IN_STEP / (double)job.group_size);
    /* Three passes: fewer once they would show 25,000 sequences, and more until they make 80 steps. Preferences
     * overfit sooner, and sampled answers are new each time, so those start from one. */
    double passes = job.compares || job.group_size ? 1 : MIN(3, ceil(25000 / n));
    /* An adapter starts from nothing, and is still learning a task's answers after 80. */
    double least_steps = job.lora_alpha && !job.compares && !job.group_size ? 150 : 80;
    double epochs = clamp(MAX(passes, ceil(least_steps / ceil(n / batch_size))), 1, 10);
    /* The usual 2e-5 at a 7B model's width, and more for a narrower one. LoRA takes ten times that at an alpha of 32,
     * and a larger alpha does a part of the rate's work. */
    double lr = MIN(2e-5 * pow(4096.0 / job.width, 0.75), 1e-4);
    if (job.lora_alpha) lr *= 10 * sqrt(32 / MAX(job.lora_alpha, 32));
    if (job.compares) lr /= 10; /* nothing but a small rate keeps the model near where it began */
    return (Defaults){
        .batch_size = (int64_t)batch_size, .epochs = epochs, .lr = in_two_digits(lr), .warmup_share = 0.05};
}

Defaults defaults_for(Job job) { return job.from_scratch || job.new_projector ? pretraining(job) : fine_tuning(job); }
