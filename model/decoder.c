/* N tokens, C channels, and E the width of the embedding, which is C unless the model projects in and out. */
#include "model/forward.h"
#include "model/layers/lora.h"

static Var *embed(Tape *t) {
    const Model *m = t->model;
    Var *images = tape_has_images(t) ? tower_forward(t) : NULL; /* (image rows, C) */
    Var *x = adapt_embedding(t, embed_tokens(t));               /* (N, E) */
    if (config_has_kind(m->config, LAYER_CROSS))
        t->images = images;
    else if (images)
        x = place_images(t, x, images);
    if (m->project_in.weight) x = cast(t, linear(t, cast(t, x, compute_type(t)), &m->project_in), F32); /* (N, C) */
    return embed_positions(t, x);
}

Var *decoder_forward(Tape *t) {
    const Model *m = t->model;
    int layers = m->config->layers, tower_layers = config_all_layers(m->config) - layers;
    rope_prepare(t);
    Residual x = {.sum = embed(t)}; /* (N, C), F32 */
    if (m->layer_embedding.weight) t->layer_inputs = embed_layer_inputs(t, tape_hold(x.sum));
    if (m->embedding_norm.weight) residual_renorm(t, &x, &m->embedding_norm);
    for (int layer = 0; layer < layers; layer++) block_forward(t, &x, layer, tower_layers + layer);
    tape_drop(t, t->images);
    tape_drop(t, t->layer_inputs);
    EACH_KIND (kind, m->config) tape_drop(t, t->lent_keys[kind]);
    /* The head is linear, so the logits' scale can come before it. */
    if (!m->project_out.weight) return scaled(t, head_norm(t, &x), m->config->logit_scale); /* (N, C), compute type */
    return linear(t, residual_final_norm(t, &x, &m->final_norm), &m->project_out);          /* (N, E) */
}
