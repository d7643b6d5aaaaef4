/* The exact GEMV, for each type of weights. */
#include "kernels/cpu/gemv.h"

void gemv(Tensor out, Tensor a, Tensor b, float alpha, bool add) {
    Gemv g = {.out = out, .a = a, .b = b, .alpha = alpha, .add = add};
    switch (b.type) {
    case F32: gemv_of_type(g, F32, false); break;
    case BF16: gemv_of_type(g, BF16, false); break;
    case F16: gemv_of_type(g, F16, false); break;
    case Q8: gemv_of_type(g, Q8, false); break;
    case MXFP4: gemv_of_type(g, MXFP4, false); break;
    case NF4: gemv_of_type(g, NF4, false); break;
    default: DIE("the CPU has no GEMV for weights in %s", dtype_name(b.type));
    }
}
