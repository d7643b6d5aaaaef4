/* What an adapter adds to the layers. Each does nothing for a module that the adapter leaves alone, or on a tape
 * that has it turned off. */
#pragma once

#include "model/tape.h"

/* y += scale * dropout(x) A^T B^T. The backward adds to dx, if there is one. */
void lora_forward(Tape *t, Tensor y, Tensor x, const Module *module);
void lora_backward(Tape *t, Tensor dx, Tensor dy, Tensor x, const Module *module);

/* Fused decoding: one launch makes h = x A^T, with the op's norm, and B joins the op. Release the result's h. */
bool lora_fuses(const Module *module);
LowRank lora_fused(Tape *t, const FusedLinear *op, const Module *module);

/* Of the tokens' embeddings x, F32: x += scale * A[token] B^T, or x = the adapter's own row for the token. */
Var *adapt_embedding(Tape *t, Var *x);

/* linear_rows and its backward for the LM head, with the adapter's own rows in place of the head's. x holds the listed
 * rows of the pass. The backward spoils dlogits. */
void adapted_head(Tape *t, Tensor logits, Tensor x, const int32_t *rows);
void adapted_head_backward(Tape *t, Tensor dx, Tensor dlogits, Tensor x, const int32_t *rows);
