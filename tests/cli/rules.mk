# Both programs with faults on demand: see faults.c. They have the emulator's GPUs as well as the CPU.
FAULTY_CALLS := rename link unlink remove mkdir fsync fdatasync close write fopen statvfs now \
    _Z10cudaMallocPPvm _Z14cudaMallocHostPPvm _Z14cudaMemGetInfoPmS_ \
    _Z20cudaGraphInstantiatePP13EmuExecutableP8EmuGraphy
FAULTY_FLAGS := $(FAULTY_CALLS:%=-Wl,--wrap=%)
FAULTY := $(BUILD)/faulty/train $(BUILD)/faulty/generate

$(FAULTY): $(BUILD)/faulty/%: $(BUILD)/%.c.o $(BUILD)/tests/cli/faults.c.o $(CLI) $(MODEL) $(DATA) $(KERNELS) $(EMULATOR) $(BASE)
	$(call link,$(FAULTY_FLAGS) $(EMU_LIBRARIES))
test-programs: $(FAULTY)

# Both programs on the emulator, with a fast path that breaks on demand, for tests/cli/self-check.t.
BROKEN_CALLS := $(shell sed -n 's/^WRAP.*"\(_Z.*\)".*/\1/p' tests/cli/kernel_faults.cc)
BROKEN_FLAGS := $(BROKEN_CALLS:%=-Wl,--wrap=%)
BROKEN := $(BUILD)/broken/train $(BUILD)/broken/generate

$(BUILD)/broken/kernel_faults.o: tests/cli/kernel_faults.cc $(BUILD)/settings
	@mkdir -p $(@D)
	@$(CC) $(EMU_FLAGS) -MMD -MP -c $< -o $@
$(BROKEN): $(BUILD)/broken/%: $(BUILD)/%.c.o $(BUILD)/broken/kernel_faults.o $(CLI) $(MODEL) $(DATA) $(KERNELS) $(EMULATOR) $(BASE)
	$(call link,$(BROKEN_FLAGS) $(EMU_LIBRARIES))
test-programs: $(BROKEN)

$(BUILD)/tensor_gap: $(BUILD)/tests/support/tensor_gap.c.o $(MODEL) $(DATA) $(KERNELS) $(CUDA) $(TAP)
	$(call link,$(CUDA_LIBRARIES))
test-programs: $(BUILD)/tensor_gap
