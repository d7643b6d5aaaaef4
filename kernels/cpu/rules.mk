# The levels above the baseline: see level.h. Each compiles its files again, with its flags.
LEVELS_x86_64 := avx_vnni avx512 avx512_vnni avx512_bf16
LEVELS_aarch64 := dotprod
LEVELS := $(if $(CPU_LEVELS),$(LEVELS_$(PROCESSOR)))

LEVEL_FLAGS_avx_vnni := -march=x86-64-v3 -mavxvnni
LEVEL_FLAGS_avx512 := -march=x86-64-v4
LEVEL_FLAGS_avx512_vnni := -march=x86-64-v4 -mavx512vnni
LEVEL_FLAGS_avx512_bf16 := -march=x86-64-v4 -mavx512bf16
LEVEL_FLAGS_dotprod := -march=armv8.2-a+dotprod
LEVEL_FILES_avx_vnni := integer_matmul
LEVEL_FILES_avx512 := integer_matmul vector_kernels gemv packed_matmul tile_matmul attention attention_backward \
    attention_decode attention_tiles activation cross_entropy
LEVEL_FILES_avx512_vnni := integer_matmul
LEVEL_FILES_avx512_bf16 := bf16_matmul bf16_gemv bf16_tiles
LEVEL_FILES_dotprod := integer_matmul

# For tests: the x86 levels with plain C in place of their instructions. Optimising that fully would take minutes.
# gcc would misalign the stack for a vector that is wider than its registers.
ifdef TWINS
TWIN_FLAGS := -include tests/kernels/twins.h -Og -g0 -Wno-psabi -fno-ipa-stack-alignment -mpreferred-stack-boundary=6 -mincoming-stack-boundary=4
LEVEL_FLAGS_avx_vnni := $(TWIN_FLAGS) -DTWINS_VNNI
LEVEL_FLAGS_avx512 := $(TWIN_FLAGS) -DTWINS_AVX512
LEVEL_FLAGS_avx512_vnni := $(TWIN_FLAGS) -DTWINS_AVX512 -DTWINS_VNNI
LEVEL_FLAGS_avx512_bf16 := $(TWIN_FLAGS) -DTWINS_AVX512 -DTWINS_BF16
$(BUILD)/kernels/cpu/level.c.o: private C_FLAGS += $(TWIN_FLAGS)
endif

define level_rules
KERNELS += $(patsubst %,$(BUILD)/kernels/cpu/%.$(1).o,$(LEVEL_FILES_$(1)))
$(BUILD)/kernels/cpu/%.$(1).o: kernels/cpu/%.c $(SETTINGS)
	$$(call compile,-DLEVEL='"$(1)"' $$(LEVEL_FLAGS_$(1)), for $(1))
endef
$(foreach level,$(LEVELS),$(eval $(call level_rules,$(level))))

$(BUILD)/kernels/cpu/level.c.o: private C_FLAGS += $(if $(LEVELS),-DHAS_LEVELS)
