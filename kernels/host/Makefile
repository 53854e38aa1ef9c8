# Builds the emulator into OUT, under the names of the libraries that it stands in for. `emulate` calls it.
.DELETE_ON_ERROR:
KERNELS ?= ..
TOOLKIT := $(CUDA_HOME)/targets/x86_64-linux/include
CXXFLAGS := -std=c++17 -O1 -fPIC -ftls-model=initial-exec -ffp-contract=off -fwrapv -fno-strict-aliasing \
	-fcf-protection=none -fno-extern-tls-init -I. $(addprefix -isystem ,$(TOOLKIT) $(TOOLKIT)/cccl $(CUDA_HOME)/include)
# ASan cannot follow the stacks of emulated threads, so the arrays on them get bounds checks instead.
CHECKED := -g1 -Wall -Wno-unknown-pragmas -Werror -fsanitize=address,bounds-strict,alignment,shift \
	-fno-sanitize-recover=all --param asan-stack=0
OURS := $(patsubst $(KERNELS)/%.cu,$(OUT)/ours-%.o,$(wildcard $(KERNELS)/*.cu))
EXACT := $(patsubst $(KERNELS)/exact/%.cu,$(OUT)/exact-%.o,$(wildcard $(KERNELS)/exact/*.cu))
CANDLES := $(patsubst %,$(OUT)/candle-%.o,affine binary cast conv fill indexing reduce sort ternary unary)
HOST := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp))

# Each of candle's files defines the helpers of their common header again.
$(OUT)/libcuda.so.1: $(CANDLES) $(OURS) $(EXACT) $(HOST)
	printf 'libcublasLt.so.13 { cublasLt*; }; libcublas.so.13 { cublas[A-KM-Z]*; }; libcurand.so.10 { curand*; };' >$(OUT)/versions
	$(CXX) -shared -fsanitize=address,undefined -Wl,-Bsymbolic,-z,muldefs,--version-script=$(OUT)/versions $^ -o $@
	for name in libcublas.so.13 libcublasLt.so.13 libcurand.so.10 libcudnn.so.9 libcufft.so.12 libnccl.so.2 libnvrtc.so.13; do ln -sf libcuda.so.1 $(OUT)/$$name; done
	ln -sf $(TOOLKIT)/../lib/libnvrtc-builtins.so.* $(OUT)

# Compiles a .cu file as it is, followed by a line that registers each of its kernels.
define compile_kernels
	{ echo '#include "$<"'; $(CXX) $(CXXFLAGS) -w -E -include language.h -x c++ $< | grep -v '^#' | tr '\n' ' ' | \
	  grep -oP '__attribute__\(\(used\)\)\s+void\s+\K\w+' | sed 's/.*/static bool has_& = emulator::add("&", $(2), &);/'; } | \
	  $(CXX) $(CXXFLAGS) $(1) -include language.h -x c++ -c - -o $@
endef

$(OUT)/ours-%.o: $(KERNELS)/%.cu $(wildcard $(KERNELS)/*.cuh $(KERNELS)/exact/*.cuh) language.h block.h mma.h
	$(call compile_kernels,$(CHECKED),false)

$(OUT)/exact-%.o: $(KERNELS)/exact/%.cu $(wildcard $(KERNELS)/*.cuh $(KERNELS)/exact/*.cuh) language.h block.h mma.h
	$(call compile_kernels,$(CHECKED),false)

$(OUT)/candle-%.o: $(CANDLE)/%.cu language.h block.h mma.h
	$(call compile_kernels,-w,true)

# Users' kernels are compiled while their program runs, when thread-local storage is no longer static.
$(OUT)/nvrtc.o: CHECKED := $(CHECKED) -DREAL_NVRTC='"$(TOOLKIT)/../lib/libnvrtc.so.13"' -DCOMPILE='"$(CXX) -shared -I$(CURDIR) \
	$(filter-out -ftls-model=% -I.,$(CXXFLAGS)) $(filter-out -W%,$(CHECKED)) -w -include language.h"'
$(OUT)/block.o: CHECKED := -O2 -Wall -Werror
$(OUT)/%.o: %.cpp block.h counts.h stream.h tf32.h
	$(CXX) $(CXXFLAGS) $(CHECKED) -c $< -o $@
