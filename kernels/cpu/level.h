/* Run-time dispatch. A level is a set of instructions. The baseline is what CPU_FLAGS names, and all code is compiled
 * for it. The few files that gain from more are compiled again for each higher level, with LEVEL as its name: the
 * Makefile lists them. */
#pragma once

#include "kernels/cpu/threads.h"

/* Ends the declaration of what such a file defines, and gives each copy a symbol of its own. */
#ifdef LEVEL
#define PER_LEVEL(name) __asm__(#name "_" LEVEL)
#else
#define PER_LEVEL(name)
#endif
#if defined(LEVEL) && defined(__AVX512F__)
#define PER_WIDTH(name) __asm__(#name "_avx512")
#else
#define PER_WIDTH(name)
#endif

/* The ops that are bound by arithmetic, other than matmuls. The rest gain nothing from wider vectors. */
#define WIDE_OPS(X)                              \
    X(AttentionOp, attention)                    \
    X(AttentionBackwardOp, attention_backward)   \
    X(ActivationOp, activation)                  \
    X(ActivationBackwardOp, activation_backward) \
    X(CrossEntropyOp, cross_entropy)

/* See matmul.h. */
typedef void GemvKernel(Tensor out, Tensor a, Tensor b, float alpha, bool add);
typedef void GemmKernel(const Matmul *m, Range cols, bool add, float *scratch);
typedef void TileKernel(Tensor out, Tensor a, bool transpose_a, Tensor b, bool add, Tensor ahead);

/* What is compiled once for each width of vector. */
typedef struct {
    int lanes;
    GemvKernel *gemv;
    GemmKernel *packed_matmul;
    WIDE_OPS(OP_FIELD)
} VectorKernels;
extern const VectorKernels vector_kernels PER_WIDTH(vector_kernels);

typedef struct Level {
    const char *name;
    const VectorKernels *vectors;
    GemmKernel *integer_matmul;
    GemmKernel *bf16_matmul, *bf16_gemv; /* these three are optional */
    TileKernel *bf16_tile_matmul;
} Level;

#define LEVEL_VARIABLE "CAUSAL_CPU"

/* Those that the build and this processor both have, the baseline first and the fastest last. Gives their count. */
enum { MAX_LEVELS = 5 };
int levels_available(const Level *levels[MAX_LEVELS]);
/* The one that $CAUSAL_CPU names, or else the fastest that passes its self-check. NULL if the name is of none. */
const Level *level_chosen(Error *err);

/* As backend_cpu, which takes the chosen level. */
Backend *backend_cpu_at(const Level *level, int threads);

/* These take a CPU back end. */
static inline const Level *cpu_level(const Backend *cpu) { return ((const Cpu *)cpu)->level; }
static inline void cpu_allow_rounding(Backend *cpu, Rounding rounding) { ((Cpu *)cpu)->rounding = rounding; }
static inline void cpu_allow_bf16_attention(Backend *cpu, bool allowed) { ((Cpu *)cpu)->bf16_attention = allowed; }
/* Whether a linear layer with these weights would round its operands, given enough rows. */
bool cpu_rounds_with(const Backend *cpu, Tensor weights);
