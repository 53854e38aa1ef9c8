// Stands before NVRTC. What the real library compiles is also compiled for the host, and loaded here.
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>

#include "block.h"

using emulator::die;

namespace {

std::mutex mutex;
std::map<nvrtcProgram, std::string> sources;

void* real_symbol(const char* name) {
    static void* const library = dlopen(REAL_NVRTC, RTLD_NOW);
    if (!library) die(dlerror());
    return dlsym(library, name);
}

#define REAL(name) reinterpret_cast<decltype(&name)>(real_symbol(#name))

// The entry is the last `__global__` function. Loading the library registers it.
void load(const std::string& source) {
    const std::string mark = "__global__ void ";
    const size_t start = source.rfind(mark) + mark.size();
    const std::string entry = source.substr(start, source.find('(', start) - start);
    if (emulator::find(entry.c_str())) return;
    std::string folder = std::filesystem::temp_directory_path() / "emulator-XXXXXX";
    if (!mkdtemp(folder.data()) || folder.find('\'') != std::string::npos) die("cannot use " + folder);
    std::ofstream(folder + "/kernel.cpp") << source << "static bool has = emulator::add(\"" << entry
                                          << "\", false, " << entry << ");\n";
    const std::string command = "env -u LD_PRELOAD " COMPILE " '" + folder + "/kernel.cpp' -o '" + folder + "/kernel.so'";
    const bool is_loaded = system(command.c_str()) == 0 && dlopen((folder + "/kernel.so").c_str(), RTLD_NOW);
    std::filesystem::remove_all(folder);
    if (!is_loaded) die("the kernel uses more of CUDA than kernels/host/language.h has");
}

}  // namespace

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int count,
                               const char* const* headers, const char* const* names) {
    const nvrtcResult result = REAL(nvrtcCreateProgram)(program, source, name, count, headers, names);
    std::lock_guard lock(mutex);
    if (result == NVRTC_SUCCESS) sources[*program] = source;
    return result;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
    const nvrtcResult result = REAL(nvrtcCompileProgram)(program, count, options);
    std::lock_guard lock(mutex);
    if (result == NVRTC_SUCCESS) load(sources[program]);
    return result;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) { return REAL(nvrtcGetProgramLogSize)(program, size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) { return REAL(nvrtcGetProgramLog)(program, log); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) { return REAL(nvrtcGetCUBINSize)(program, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) { return REAL(nvrtcGetCUBIN)(program, cubin); }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return REAL(nvrtcDestroyProgram)(program); }
