/* Repositories that wrap a language model with a vision tower or an audio encoder that we do not run. They are tuned
 * and sampled as text, and their other parts are saved as they came. */
#include "model/families/family.h"

/* Where the wrapper says nothing of tying or of EOS, its text model's word counts. */
static void read_wrapper(Config *c, Json json) {
    Json text = json_child(json, "text_config");
    if (!text.object) json_fail(json, "\"text_config\" is missing");
    const Family *family = family_named(json_string(text, "model_type", c->family->wraps));
    if (!family || (!family->is_backbone && strcmp(family->model_type, c->family->wraps) != 0)) {
        refuse_key(text, "model_type");
        c->names = &llama_names;
        return;
    }
    c->names = family->names;
    family->read(c, text);
    require_flag(text, "is_causal", true);
    refuse_key(text, "quantization_config");
    c->wrapped = true;
    c->prefix = "model.language_model.";
    c->tied = json_flag(json, "tie_word_embeddings", c->tied);
    if (json_has(json, "eos_token_id")) c->eos.count = 0;
    read_eos(c, json, NONE);
}

/* Files that are laid out as LLaVA's have a whole causal LM inside. */
static void read_llava_layout(Config *c, Json json) {
    read_wrapper(c, json);
    c->prefix = "language_model.model.";
    c->head_name = "language_model.lm_head";
}

#define LLAVA_LAYOUT           \
    .read = read_llava_layout, \
    .aliases = {{"language_model.model.", "model.language_model.", true}, {"language_model.lm_head", "lm_head", true}}

const Family family_gemma3 = {.model_type = "gemma3", .wraps = "gemma3_text", LLAVA_LAYOUT};
const Family family_mistral3 = {.model_type = "mistral3", .wraps = "mistral", LLAVA_LAYOUT};
const Family family_gemma4 = {.model_type = "gemma4", .wraps = "gemma4_text", .read = read_wrapper};
const Family family_gemma4_unified = {
    .model_type = "gemma4_unified", .wraps = "gemma4_unified_text", .read = read_wrapper};
