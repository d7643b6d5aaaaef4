#include "model/objectives/reference.h"

void reference_open(Reference *r, const Dataset *data, const Dataset *validation) {
    *r = (Reference){.data = data, .validation = validation};
    r->count = dataset_examples(data) + (validation ? dataset_examples(validation) : 0);
    r->scores = NEW(ReferenceScore, r->count);
    for (int64_t i = 0; i < r->count; i++) r->scores[i].partner = NONE;
}

void reference_close(Reference *r) {
    free(r->scores);
    *r = (Reference){0};
}

static int64_t place_of(const Reference *r, const Dataset *data, int64_t example) {
    return example + (data == r->data ? 0 : dataset_examples(r->data));
}

ReferenceScore reference_score(const Reference *r, const Dataset *data, int64_t example) {
    return r->scores[place_of(r, data, example)];
}

bool reference_skips(const Reference *r, StepSequences examples) {
    bool known = true;
    for (int64_t i = 0; i < examples.count; i++)
        known &= reference_score(r, examples.data, examples.sequences[i]).partner != NONE;
    REQUIRE(known || r->records);
    return known && r->records;
}

void reference_record(Reference *r, const Dataset *data, int64_t example, ReferenceScore score) {
    ReferenceScore *kept = &r->scores[place_of(r, data, example)];
    if (kept->partner != NONE) return;
    *kept = score;
    r->known += data == r->data;
    r->changed = true;
}

/* ---- The file: the scores as they lie in memory, and then a hash of them and the key. ---- */

void reference_write(const Reference *r, uint64_t key, Text *bytes) {
    size_t size = r->count * sizeof *r->scores;
    uint64_t hash = random_key_of_words(key, r->scores, size);
    text_append(bytes, (const char *)r->scores, size);
    text_append(bytes, (const char *)&hash, sizeof hash);
}

bool reference_read(Reference *r, uint64_t key, Bytes bytes) {
    Cursor file = {bytes};
    Bytes scores = take_bytes(&file, r->count * sizeof *r->scores);
    uint64_t hash = take_number(&file, sizeof hash);
    if (file.overrun || file.at != bytes.size || hash != random_key_of_words(key, scores.data, scores.size))
        return false;
    int64_t known = 0, of_data = dataset_examples(r->data);
    for (int64_t i = 0; i < r->count; i++) {
        ReferenceScore score;
        memcpy(&score, scores.data + i * sizeof score, sizeof score);
        if (score.partner < NONE || score.partner >= (i < of_data ? of_data : r->count - of_data)) return false;
        known += i < of_data && score.partner != NONE;
    }
    memcpy(r->scores, scores.data, scores.size);
    r->known = known;
    return true;
}
