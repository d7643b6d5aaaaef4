#include "kernels/cpu/level.h"

#include "base/environment.h"
#include "base/progress.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/vector.h"
#include "kernels/self_check.h"

#include <stdio.h>

/* ---- What there is ---- */

static const Level baseline = {BASELINE_NAME, &vector_kernels, integer_matmul};

#if defined(HAS_LEVELS) && defined(__x86_64__)
#include <cpuid.h>

extern const VectorKernels vector_kernels_avx512;
GemmKernel integer_matmul_avx_vnni, integer_matmul_avx512, integer_matmul_avx512_vnni;

/* Not every compiler's __builtin_cpu_supports knows this one. */
static bool has_avx_vnni(void) {
    unsigned eax, others;
    return __builtin_cpu_supports("avx2") && __get_cpuid_count(7, 1, &eax, &others, &others, &others) && eax & 1 << 4;
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
}

/* Intel's processors issue this dot product at most half as often as that of 16-bit integers. */
static bool has_fast_bf16(void) { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

static int higher_levels(const Level **levels) {
    static const Level avx_vnni = {"avx_vnni", &vector_kernels, integer_matmul_avx_vnni};
    static const Level avx512 = {"avx512", &vector_kernels_avx512, integer_matmul_avx512};
    static const Level avx512_vnni = {"avx512_vnni", &vector_kernels_avx512, integer_matmul_avx512_vnni};
    static const Level avx512_bf16 = {"avx512_bf16",
                                      &vector_kernels_avx512,
                                      integer_matmul_avx512_vnni,
                                      .bf16_matmul = bf16_matmul,
                                      .bf16_gemv = bf16_gemv,
                                      .bf16_tile_matmul = bf16_tile_matmul};
    int count = 0;
    if (has_avx_vnni()) levels[count++] = &avx_vnni;
    if (has_avx512()) levels[count++] = &avx512;
    if (!has_avx512() || !__builtin_cpu_supports("avx512vnni")) return count;
    levels[count++] = &avx512_vnni;
    if (has_fast_bf16()) levels[count++] = &avx512_bf16;
    return count;
}
#elif defined(HAS_LEVELS) && defined(__aarch64__)
#include <sys/auxv.h>

GemmKernel integer_matmul_dotprod;

static int higher_levels(const Level **levels) {
    static const Level dotprod = {"dotprod", &vector_kernels, integer_matmul_dotprod};
    levels[0] = &dotprod;
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 1 : 0;
}
#else
static int higher_levels(const Level **levels UNUSED) { return 0; }
#endif

int levels_available(const Level *levels[MAX_LEVELS]) {
    levels[0] = &baseline;
    return 1 + higher_levels(levels + 1);
}

/* ---- Choosing ---- */

static const Level *level_named(const char *name, Error *err) {
    const Level *levels[MAX_LEVELS];
    char names[MAX_LEVELS * 16];
    for (int i = 0, count = levels_available(levels), used = 0; i < count; i++) {
        if (!strcmp(levels[i]->name, name)) return levels[i];
        used += snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "", levels[i]->name);
    }
    fail(err, NULL, 0, LEVEL_VARIABLE " is \"%s\", but this build on this processor has only: %s", name, names);
    return NULL;
}

static bool passes_self_check(const Level *level) {
    Backend *tried = backend_cpu_at(level, 1), *trusted = backend_cpu_at(&baseline, 1);
    cpu_allow_rounding(tried, ROUND_WITH_NARROW_WEIGHTS);
    cpu_allow_rounding(trusted, ROUND_WITH_NARROW_WEIGHTS);
    bool passed = self_check_level(tried, trusted);
    backend_close(tried);
    backend_close(trusted);
    if (!passed) note("the %s kernels fail their self-check on this processor, and are not used", level->name);
    return passed;
}

static const Level *fastest_level(void) {
    const Level *levels[MAX_LEVELS];
    int last = levels_available(levels) - 1;
    while (last > 0 && !passes_self_check(levels[last])) last--;
    return levels[last];
}

const Level *level_chosen(Error *err) {
    static const Level *_Atomic fastest;
    const char *name = environment_value(LEVEL_VARIABLE);
    if (name) return level_named(name, err);
    if (!fastest) fastest = fastest_level();
    return fastest;
}
