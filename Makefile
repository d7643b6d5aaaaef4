# make            ./train and ./generate, with CUDA when nvcc is found
# make install    what make built, as causal-train and causal-generate, with the manual; make uninstall removes them
# make dist       a tarball of the last commit
# make demo       train a small model and sample from it; make demo-vision does so with images, demo-rl by GRPO
# make test       every test that needs no network; make sanitize runs them under ASan and UBSan
# make test-hub   real models against transformers; make test-install tries the tarball and a clone on one
# make bench      our speed beside PyTorch's
# make gpu-report tests, sanitizers and benchmarks on this GPU, in one file; make gpu-report-parts lists its PARTS
# make racecheck, rehearse, test-cuda-build, test-gpu-report    what can be checked of the CUDA code with no GPU
# make lint       formatters and linters
# make dumps      remake the PyTorch dumps that the tests compare with
#
# Settings: NVCC= (empty) leaves CUDA out, MPI= Open MPI, STB= stb_image and CSV= libcsv; CUDA_ARCHS="80 90a" picks
# GPUs. docs/install.md has them all.

VERSION := 0.4.0

# conda's compilers export a BUILD that names the platform, and flags that would undo -O3 and CPU_FLAGS.
ifdef CONDA_TOOLCHAIN_BUILD
undefine BUILD
undefine CFLAGS
CPPFLAGS := -isystem $(CONDA_PREFIX)/include
# That folder has GNU's iconv.h, which hides the C library's.
ICONV := -liconv
endif

PREFIX ?= /usr/local
BUILD ?= build/default
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
NVCC_KNOWS := $(if $(NVCC),$(patsubst sm_%,%,$(shell $(NVCC) --list-gpu-code)))
CUDA_ARCHS ?= $(strip 75 80 89 90a $(filter 100,$(NVCC_KNOWS)) $(filter 120,$(NVCC_KNOWS)))
PROCESSOR := $(firstword $(subst -, ,$(shell $(CC) -dumpmachine 2>/dev/null)))
CPU_FLAGS ?= $(if $(filter x86_64,$(PROCESSOR)),-march=x86-64-v3)
CPU_LEVELS ?= 1
CFLAGS ?= -O3 -g
LIBRARIES := openblas json-c libpcre2-8 libutf8proc zlib libzstd libcurl libcrypto libpng libjpeg libtiff-4 libwebp \
    libwebpdemux libexif libmicrohttpd libedit
# conda's pkg-config would look for libraries under PREFIX.
PKG_CONFIG := env -u PREFIX pkg-config
unexport PREFIX
MPI ?= $(shell $(PKG_CONFIG) --exists ompi-c 2>/dev/null && echo ompi-c)
# Only the header of stb_image is used.
STB ?= $(shell $(PKG_CONFIG) --exists stb 2>/dev/null && echo stb)
# libcsv has no pkg-config file.
CSV ?= $(shell $(CC) $(CPPFLAGS) -include csv.h -fsyntax-only -x c /dev/null 2>/dev/null && echo csv)

WARNINGS := -Wall -Wextra -Wno-missing-field-initializers -Wshadow $(if $(WERROR),-Werror)
SANITIZERS := $(if $(SANITIZE),-fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
PREPROCESS := -I. -D_GNU_SOURCE -DVERSION='"$(VERSION)"' $(if $(MPI),-DHAS_MPI) $(if $(STB),-DHAS_STB) \
    $(if $(CSV),-DHAS_CSV) $(patsubst -I%,-isystem %,$(shell $(PKG_CONFIG) --cflags $(LIBRARIES) $(MPI) $(STB) 2>/dev/null)) $(CPPFLAGS)
HOST_FLAGS := $(PREPROCESS) $(WARNINGS) $(CPU_FLAGS) -pthread -fopenmp-simd -fno-math-errno $(CFLAGS) $(SANITIZERS)
C_FLAGS := -std=c17 -ffp-contract=fast -Wstrict-prototypes -Wmissing-prototypes $(HOST_FLAGS)
LINK_FLAGS := -pthread $(SANITIZERS) $(LDFLAGS)
LINK_LIBRARIES := $(shell $(PKG_CONFIG) --libs $(LIBRARIES) $(MPI) 2>/dev/null) $(CSV:%=-l%) $(ICONV) -lm -ldl

objects = $(patsubst %,$(BUILD)/%.o,$(sort $(shell find $(1) -name '*.c' 2>/dev/null)))
BASE := $(call objects,base)
DATA := $(call objects,data)
KERNELS := $(call objects,kernels/cpu $(filter-out kernels/no_cuda.c,$(wildcard kernels/*.c)))
MODEL := $(call objects,model)
CLI := $(call objects,cli)

quote = '$(subst ','\'',$(1))'
settings = $(foreach name,$(1),$(call quote,$(name)=$($(name))))
SETTING_NAMES := BUILD CC CFLAGS CPPFLAGS LDFLAGS CPU_FLAGS CPU_LEVELS NVCC NVCCFLAGS CUDA_ARCHS MPI STB CSV SANITIZE
FEATURES = $(if $(NVCC),with CUDA for $(CUDA_ARCHS:%=sm_%),without CUDA), $(if $(NCCL),with,without) NCCL, \
    $(if $(MPI),with,without) MPI, $(if $(STB),with,without) stb_image, $(if $(CSV),with,without) libcsv

# build/last tells make install what ./train and ./generate are, and since when.
all: $(BUILD)/train $(BUILD)/generate
	@for built in $^; do cmp -s $$built $${built##*/} || cp -f $$built . || exit; done
	@mkdir -p build && printf '%s\n' "$(FEATURES)" $(call settings,$(SETTING_NAMES)) >build/last
	@echo "Built ./train and ./generate $(FEATURES)"
train generate: all

# Objects depend on this record of the settings, so that changing one rebuilds them.
SETTINGS := $(BUILD)/settings
CHECK_PACKAGES := scripts/install-packages.sh --name-only build
RECORD := $(call quote,$(CC) $(C_FLAGS) $(LINK_FLAGS) $(NVCC) $(NVCC_FLAGS) $(CPU_LEVELS))
$(SETTINGS): FORCE
	@$(CHECK_PACKAGES)
	@mkdir -p $(@D)
	@echo $(RECORD) | cmp -s - $@ || echo $(RECORD) >$@

compile = @mkdir -p $(@D) && echo "CC   $<$(2)" && $(CC) $(C_FLAGS) $(1) -MMD -MP -c $< -o $@

$(BUILD)/%.c.o: %.c $(SETTINGS)
	$(call compile)

# Adds to KERNELS their copies for newer processors.
include kernels/cpu/rules.mk

# Each defines the objects and libraries of its way to run CUDA code: CUDA, CUDA_LIBRARIES; EMULATOR, EMU_LIBRARIES.
ifneq ($(NVCC),)
include kernels/cuda/rules.mk
else
CUDA := $(BUILD)/kernels/no_cuda.c.o
endif
include tests/emulator/rules.mk

link = @mkdir -p $(@D) && echo "LINK $@" && $(CC) $(LINK_FLAGS) $^ $(1) $(LINK_LIBRARIES) -o $@

$(BUILD)/train $(BUILD)/generate: $(BUILD)/%: $(BUILD)/%.c.o $(CLI) $(MODEL) $(DATA) $(KERNELS) $(CUDA) $(BASE)
	$(call link,$(CUDA_LIBRARIES))
$(BUILD)/emulator/train $(BUILD)/emulator/generate: $(BUILD)/emulator/%: $(BUILD)/%.c.o $(CLI) $(MODEL) $(DATA) $(KERNELS) $(EMULATOR) $(BASE)
	$(call link,$(EMU_LIBRARIES))

# It builds only if nothing has been built: under sudo, PATH and the environment would give other settings.
GIVEN := $(foreach name,$(SETTING_NAMES),$(if $(findstring command,$(origin $(name))),$(name)))
install: $(if $(wildcard build/last),$(filter all,$(MAKECMDGOALS)),all)
install uninstall:
	@scripts/install.sh $@ $(call quote,$(DESTDIR)) $(call quote,$(PREFIX)) $(call settings,$(GIVEN))

# git gives every file the commit's time, and this umask is not the user's, so a commit has one tarball.
TARBALL := causal.c-$(VERSION).tar.gz
dist:
	@test -e .git || { echo "make dist packs a commit, so it needs a git clone" >&2; exit 1; }
	@git diff --quiet HEAD || echo "Changes that are not committed are left out" >&2
	git -c tar.umask=022 archive --prefix=causal.c-$(VERSION)/ --output=$(TARBALL:.gz=) HEAD
	gzip --best --no-name --force $(TARBALL:.gz=)

# A test links only the layers below its folder, which keeps includes pointing one way. NAME.emu runs its CUDA code on
# the CPU.
TAP := $(BUILD)/tests/support/tap.c.o $(BASE)
ON_DEVICES := $(BUILD)/tests/support/targets.c.o $(KERNELS) $(TAP)
WITH_MODELS := $(BUILD)/tests/support/dump.c.o $(MODEL) $(DATA) $(ON_DEVICES)
$(BUILD)/tests/base/%.t: $(BUILD)/tests/base/%.c.o $(TAP)
	$(call link)
$(BUILD)/tests/data/%.t: $(BUILD)/tests/data/%.c.o $(DATA) $(TAP)
	$(call link)
$(BUILD)/tests/kernels/%.t: $(BUILD)/tests/kernels/%.c.o $(ON_DEVICES) $(CUDA)
	$(call link,$(CUDA_LIBRARIES))
$(BUILD)/tests/kernels/%.emu: $(BUILD)/tests/kernels/%.c.o $(ON_DEVICES) $(EMULATOR)
	$(call link,$(EMU_LIBRARIES))
$(BUILD)/tests/model/%.t: $(BUILD)/tests/model/%.c.o $(WITH_MODELS) $(CUDA)
	$(call link,$(CUDA_LIBRARIES))
$(BUILD)/tests/model/%.emu: $(BUILD)/tests/model/%.c.o $(WITH_MODELS) $(EMULATOR)
	$(call link,$(EMU_LIBRARIES))

tests_in = $(patsubst %.c,$(BUILD)/%.$(2),$(sort $(wildcard $(1:%=tests/%/*.c))))
HOST_ONLY := $(filter $(BUILD)/tests/model/hub% $(BUILD)/tests/model/reward%,$(call tests_in,model,emu))
TESTS := $(call tests_in,base data kernels model,t) $(filter-out $(HOST_ONLY),$(call tests_in,kernels model,emu)) \
    $(EMU_TEST)
include $(filter-out tests/emulator/%,$(wildcard tests/*/rules.mk))
PROGRAMS := $(addprefix $(BUILD)/,train generate emulator/train emulator/generate)
JOBS := $(shell nproc)

# These install what they lack first, so the rest is a second make, which then finds the libraries.
second_make = @scripts/install-packages.sh $(1) && $(MAKE) --no-print-directory $(if $(findstring -j,$(MAKEFLAGS)),,-j$(JOBS)) $(2)

# With no GPU here, a demo does not wait for nvcc. It makes ./train and ./generate only if it would replace none.
DEMO_BUILD = $(if $(shell nvidia-smi --list-gpus 2>/dev/null),$(BUILD),build/cpu)
DEMO_PROGRAMS = $(addprefix $(if $(wildcard build/last),$(DEMO_BUILD),.)/,train generate)
demo-vision: DEMO_TOOLS := build/draw_shapes
demo demo-vision demo-rl:
	+$(call second_make,build,$(if $(filter build/cpu,$(DEMO_BUILD)),NVCC=) BUILD=$(DEMO_BUILD) $(DEMO_PROGRAMS) $(DEMO_TOOLS))
	@TRAIN=$(firstword $(DEMO_PROGRAMS)) GENERATE=$(lastword $(DEMO_PROGRAMS)) scripts/$@.sh
build/draw_shapes: $(BUILD)/scripts/draw_shapes.c.o $(BASE)
	$(call link)

PROVE = BUILD=$(BUILD) prove -j$(shell echo $$(($(JOBS) < 4 ? $(JOBS) : 4))) --exec ''
test:
	$(if $(LEAVE_OUT),@echo "Left out: $(filter $(LEAVE_OUT),$(TESTS))")
	+$(call second_make,test,test-programs)
	$(PROVE) $(filter-out $(LEAVE_OUT),$(TESTS)) tests/cli/*.t; status=$$?; $(NAME_GPU) && exit $$status
test-programs: $(TESTS) $(PROGRAMS)
	@:

sanitize:
	@$(MAKE) --no-print-directory test SANITIZE=1 NVCC= BUILD=build/sanitize CFLAGS="-O1 -g"

test-hub: all
	@scripts/install-packages.sh test
	prove --exec scripts/python.sh tests/hub/test_*.py

test-install:
	@scripts/install-packages.sh install
	prove --exec '' tests/install/install.t

bench: all $(if $(NVCC),$(BUILD)/time_attention)
	BUILD=$(BUILD) scripts/python.sh scripts/bench/bench.py $(WORKLOADS)

dumps: all
	for script in scripts/fixtures/dump_*.py; do scripts/python.sh $$script || exit; done
	scripts/trl.sh scripts/fixtures/trl_objectives.py

lint:
	@scripts/install-packages.sh lint
	@scripts/lint.sh $(PREPROCESS) $(CPU_FLAGS) -std=c17 -fopenmp-simd

clean:
	rm -rf build train generate $(TARBALL)

FORCE:
.PHONY: all train generate install uninstall dist demo demo-vision demo-rl test test-programs sanitize test-hub test-install bench dumps lint clean FORCE
.SECONDARY:
.DELETE_ON_ERROR:
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
