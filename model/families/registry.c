/* The one list of model families. A new one is a file that defines family_NAME, and a line here. */
#include "model/families/family.h"

/* clang-format off */
#define FAMILIES(X)        \
    X(gpt2)                \
    X(opt)                 \
    X(llama)               \
    X(mistral)             \
    X(ministral3)          \
    X(mixtral)             \
    X(qwen2)               \
    X(qwen3)               \
    X(qwen2_moe)           \
    X(qwen3_moe)           \
    X(gemma)               \
    X(gemma2)              \
    X(gemma3_text)         \
    X(gemma4_text)         \
    X(gemma4_unified_text) \
    X(phi3)                \
    X(smollm3)             \
    X(olmo2)               \
    X(olmo3)               \
    X(granite)             \
    X(gpt_neox)            \
    X(bloom)               \
    X(gpt_oss)             \
    X(gemma3)              \
    X(gemma4)              \
    X(gemma4_unified)      \
    X(mistral3)            \
    X(idefics3)            \
    X(smolvlm)             \
    X(paligemma)           \
    X(mllama)              \
    X(nanovlm)
/* clang-format on */

#define DECLARE(name) extern const Family family_##name;
#define ADDRESS(name) &family_##name,
FAMILIES(DECLARE)
static const Family *const families[] = {FAMILIES(ADDRESS)};

const Family *family_named(const char *model_type) {
    for (size_t i = 0; i < COUNT(families); i++)
        if (!strcmp(model_type, families[i]->model_type)) return families[i];
    return NULL;
}

char *family_names(FamilySet set) {
    Strings names = {0};
    for (size_t i = 0; i < COUNT(families); i++)
        if (set == ALL_FAMILIES || (set == BACKBONE_FAMILIES ? families[i]->is_backbone : families[i]->gguf != NULL))
            PUSH(&names, families[i]->model_type);
    Text list = {0};
    for (size_t i = 0; i < names.count; i++)
        text_printf(&list, "%s%s", !i ? "" : i + 1 < names.count ? ", " : " or ", names.at[i]);
    free(names.at);
    return list.at;
}

const Family *family_of_config(Json json) {
    const char *type = json_string(json, "model_type", NULL);
    for (size_t i = 0; !type && i < COUNT(families); i++)
        if (families[i]->known_by && json_has(json, families[i]->known_by)) return families[i];
    const Family *family = type ? family_named(type) : NULL;
    if (family) return family;
    SCOPED char *known = family_names(ALL_FAMILIES);
    if (type) json_fail(json, "\"model_type\": \"%s\" is not supported; these are: %s", type, known);
    if (!type) json_fail(json, "\"model_type\" is missing; it may be %s", known);
    return NULL;
}
