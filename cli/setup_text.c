#include "cli/setup.h"

#include "base/progress.h"
#include "model/assemble.h"
#include "model/hub/hub.h"

static void load_tokenizer(void *argument) {
    Setup *setup = argument;
    setup->tokenizer = tokenizer_load(setup->tokenizer_folder, &setup->loader_err);
}

bool setup_wait_for_tokenizer(Setup *setup, Error *err) {
    background_wait(&setup->loader);
    if (failed(&setup->loader_err)) return fail(err, NULL, 0, "%s", setup->loader_err.message);
    if (!setup->tokenizer && setup->args->from_scratch && setup->config.vocab >= BYTE_TOKENIZER_SIZE)
        setup->tokenizer = tokenizer_of_bytes();
    return true;
}

/* For a folder with no tokenizer that we read. That is no error, since token ids need none. */
static bool find_other_tokenizer(Setup *setup, Error *err) {
    const Config *c = &setup->config;
    Error unread = {0};
    if (c->tokenizer_name && is_hub_name(c->tokenizer_name))
        return (setup->tokenizer_folder = hub_resolve(c->tokenizer_name, HUB_TOKENIZER, err)) ||
               fail_within(err, c->path, 0);
    if (c->tokenizer_name) fail(&unread, c->path, 0, "it names its tokenizer by a path, which is not followed");
    if (!tokenizer_check_format(setup->folder, &unread) || failed(&unread)) note("%s", unread.message);
    return true;
}

bool setup_start_tokenizer(Setup *setup, Error *err) {
    check_row_options(setup->args->rows);
    if (!setup->tokenizer_folder && !find_other_tokenizer(setup, err)) return false;
    if (setup->tokenizer_folder) background_start(&setup->loader, load_tokenizer, setup);
    return true;
}

static bool has_byte_tokenizer(const Setup *setup) { return !setup->tokenizer_folder && setup->tokenizer; }

static bool add_config_tokens(Setup *setup, Error *err) {
    const Config *c = &setup->config;
    Strings names = {0};
    json_object_object_foreach (c->extra_tokens, key, value) {
        (void)value;
        PUSH(&names, json_string((Json){.object = c->extra_tokens, .path = c->path, .err = err}, key, ""));
    }
    if (!failed(err) &&
        !tokenizer_add_special_tokens(setup->tokenizer, names.at, names.count, c->vocab - (int32_t)names.count, err))
        fail_within(err, c->path, 0);
    free(names.at);
    return !failed(err);
}

bool setup_open_text(Setup *setup, int64_t date, Error *err) {
    const Config *c = &setup->config;
    if (!setup_wait_for_tokenizer(setup, err) ||
        (setup->tokenizer && c->extra_tokens && !add_config_tokens(setup, err)))
        return false;
    ChatSettings chat = setup->args->chat;
    chat.folder = setup->tokenizer_folder;
    chat.date = date;
    chat.of_processor = (c->vision && !c->vision_folder) || c->wrapped;
    chat.train_on = setup->args->train_on;
    chat.wraps_prompts = setup->request.wraps_prompts;
    chat.serves = setup->request.serves;
    chat.template_text = c->vision_folder ? ASSEMBLED_TEMPLATE : c->chat_template;
    chat.prefers_text = c->chat_template != NULL;
    chat.image_mark = c->vision_folder ? ASSEMBLED_IMAGE_MARK
                                       : json_object_get_string(json_object_object_get(c->extra_tokens, "image_token"));
    if (setup->tokenizer) setup->chat = chat_open(&chat, setup->tokenizer, err);
    return !failed(err);
}

void setup_keep_byte_tokenizer(Setup *setup, bool has_text) {
    if (!has_byte_tokenizer(setup)) return;
    if (has_text || setup->vision_folder) {
        note("tokenizer: none was given, so each byte is a token");
        config_set_only_special_token(&setup->config, tokenizer_eos(setup->tokenizer));
        return;
    }
    chat_free(setup->chat);
    tokenizer_free(setup->tokenizer);
    setup->chat = NULL;
    setup->tokenizer = NULL;
}

EncodeContext setup_encode_context(const Setup *setup) {
    const Config *c = &setup->config;
    int32_t eos = setup->tokenizer ? tokenizer_eos(setup->tokenizer) : NONE;
    if (eos >= c->vocab) eos = NONE; /* the tokenizer's files may name one that the model lacks */
    if (eos == NONE && c->eos.count) eos = c->eos.at[0];
    return (EncodeContext){.tokenizer = setup->tokenizer,
                           .size = c->vocab + c->unpredicted,
                           .eos = eos,
                           .position_limit = c->positions == POSITIONS_LEARNED ? c->context : MAX_CONTEXT,
                           .chat = setup->chat,
                           .processor = c->vision ? &c->processor : NULL,
                           .targets = c->unpredicted ? c->vocab : 0,
                           .ignored = setup->args->ignored,
                           .rows = setup->args->rows};
}

const char *setup_generation_folder(const Setup *setup) {
    if (has_byte_tokenizer(setup)) return NULL;
    return setup->adapter_folder && file_exists_in(setup->adapter_folder, GENERATION_CONFIG_NAME)
               ? setup->adapter_folder
               : setup->folder;
}
