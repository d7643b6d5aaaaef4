#include "model/fingerprint.h"

#include "base/thread_pool.h"
#include "model/lora.h"

enum { PART_BYTES = 1 << 18, LANES = 4, SAMPLE_BYTES = 4096 };

/* Independent lanes, each one multiplication a word, keep up with memory. Each step is a bijection. */
static uint64_t hash_part(const char *bytes, size_t size, uint64_t key) {
    uint64_t lanes[LANES] = {0}, words[LANES];
    for (; size >= sizeof words; bytes += sizeof words, size -= sizeof words) {
        memcpy(words, bytes, sizeof words);
        for (int i = 0; i < LANES; i++) {
            uint64_t mixed = (lanes[i] ^ words[i]) * 0x9e3779b97f4a7c15u;
            lanes[i] = mixed ^ mixed >> 29;
        }
    }
    return random_key_of_bytes(random_key_of_words(key, lanes, sizeof lanes), bytes, size);
}

typedef struct {
    const StoredTensor *tensor;
    uint64_t sum;
} Job;

static void hash_parts(void *opaque, int64_t begin, int64_t end) {
    Job *job = opaque;
    for (size_t at = begin * PART_BYTES; at < (size_t)end * PART_BYTES; at += PART_BYTES) {
        uint64_t hash = hash_part((const char *)job->tensor->data + at, MIN(job->tensor->bytes - at, PART_BYTES), at);
        __atomic_fetch_add(&job->sum, hash, __ATOMIC_RELAXED);
    }
}

static uint64_t add_tensor(uint64_t hash, const StoredTensor *tensor) {
    if (!tensor) return hash;
    Job job = {tensor};
    parallel_for(hash_parts, &job, ceil_div((int64_t)tensor->bytes, PART_BYTES), 1);
    stored_give_back_pages(tensor);
    return random_key(hash, job.sum);
}

uint64_t model_base_fingerprint(const Model *model) {
    if (model->lora && model->lora->base_fingerprint) return model->lora->base_fingerprint;
    uint64_t hash = 0;
    EACH_WEIGHT (w, model) {
        if (w->is_adapter || is_tied_copy(model, w)) continue;
        EACH_PIECE (piece, w) {
            hash = add_tensor(hash, piece->in_model);
            for (int i = 1; i < MAX_STORED_TENSORS; i++) hash = add_tensor(hash, piece->stored[i]);
            for (size_t i = 1; i < piece->split.count; i++) hash = add_tensor(hash, piece->split.at[i].stored);
        }
    }
    return hash | 1;
}

static uint64_t hash_json(uint64_t hash, json_object *json) {
    const char *text = json_one_line(json);
    return random_key_of_bytes(hash, text, strlen(text));
}

uint64_t model_fingerprint(const Model *model) {
    uint64_t hash = hash_json(model_base_fingerprint(model), model->config->json);
    const Lora *lora = model->lora;
    if (!lora || !lora->json) return hash;
    for (size_t i = 0; i < lora->store.tensors.count; i++) hash = add_tensor(hash, &lora->store.tensors.at[i]);
    json_object *sizes = lora_adapted_layers(model);
    hash = hash_json(hash, sizes);
    json_object_put(sizes);
    return hash;
}

uint64_t model_sample_fingerprint(const Model *model) {
    uint64_t hash = hash_json(0, model->config->json);
    EACH_WEIGHT (w, model)
        EACH_PIECE (piece, w)
            if (piece->stored[0] && !is_tied_copy(model, w))
                hash = random_key_of_bytes(hash, piece->stored[0]->data, MIN(piece->stored[0]->bytes, SAMPLE_BYTES));
    return hash;
}
