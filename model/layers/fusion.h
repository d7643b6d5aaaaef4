/* Kernel fusion for decoding, where a launch costs more than its arithmetic.
 *
 * If the back end has a FusedLinear for these rows, norm_linear and linear_out run nothing yet: they describe their
 * matmul in t->fusion, and give a deferred Var, which has no memory. The layers that follow join that op as its
 * epilogue, and the last of them launches it. So a Llama block is these four launches, and attention:
 *     norm_linear + rope + kv_cache_write    linear_out + residual_add
 *     norm_linear + activate                 linear_out + residual_add
 * Under LoRA each of the four has one launch before it, for x A^T.
 * A QK norm takes a launch after its matmul, in which RoPE and the cache write join it.
 * A post-norm needs whole rows, so it takes a launch after its matmul, in which it also adds to the stream.
 * After the last block, the final norm joins the LM head: head_norm + lm_head_logits.
 * A layer that may be given a deferred Var, and cannot join, calls fusion_launch first. */
#pragma once

#include "model/tape.h"

static inline bool is_deferred(const Var *y) { return !y->value.data; }
/* An op's scale leaves out its bias and its adapter. */
static inline bool fusion_takes_scale(const Module *module) { return !module->bias && !module->lora_a; }
/* Runs the op that y waits for, if any, and gives the result in y's place. */
Var *fusion_launch(Tape *t, Var *y);
/* Runs the op that is waiting, into the caller's memory. Its deferred Var stays without a value. */
void fusion_launch_into(Tape *t, Tensor out);
