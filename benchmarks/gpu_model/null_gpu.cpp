// An H100 that computes nothing, in place of CUDA's driver, its runtime and cuBLAS. Its memory is
// address space that nothing touches, and a launch is only counted.
//
// Each function declares just the leading arguments that it reads, and returns 0 for success.

#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>
#include <vector_types.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>

extern "C" {
struct {
  long launches, host_waits, pageable_copies, invalid_launches;
} counts;
}

namespace {

constexpr size_t kMemory = size_t{81000} << 20, kPage = 2 << 20;
constexpr int kCudaVersion = 13000, kCublasVersion = 130101, kMaxThreads = 1024;

struct Block {
  size_t size;
  cudaMemoryType type;
};

std::mutex lock;
size_t used;
thread_local int last_error;
thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} pending;

// Never destroyed, because torch still frees memory while the process exits.
auto& blocks() {
  static auto* blocks = new std::map<char*, Block>;
  return *blocks;
}

uintptr_t new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return last += 16;
}

int take(size_t size) {
  std::lock_guard guard(lock);
  if (used + size > kMemory) return last_error = cudaErrorMemoryAllocation;
  used += size;
  return 0;
}

int reserve(char** address, size_t size, cudaMemoryType type) {
  void* mapped = mmap(nullptr, size + kPage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  *address = reinterpret_cast<char*>((uintptr_t(mapped) + kPage - 1) / kPage * kPage);
  std::lock_guard guard(lock);
  blocks()[*address] = {size, type};
  return 0;
}

int release(char* address) {
  std::lock_guard guard(lock);
  if (auto block = blocks().extract(address)) {
    if (block.mapped().type == cudaMemoryTypeDevice) used -= block.mapped().size;
    munmap(address, block.mapped().size);
  }
  return 0;
}

// Memory of the host that is not pinned is "unregistered", which is 0.
cudaMemoryType type_of(char* address) {
  std::lock_guard guard(lock);
  auto after = blocks().upper_bound(address);
  if (after == blocks().begin()) return cudaMemoryTypeUnregistered;
  auto [start, block] = *std::prev(after);
  return address < start + block.size ? block.type : cudaMemoryTypeUnregistered;
}

int launch(dim3 grid, dim3 block) {
  counts.launches++;
  bool fits = grid.y < 65536 && grid.z < 65536 && block.x * block.y * block.z <= kMaxThreads;
  if (grid.x && grid.y && grid.z && fits) return 0;
  counts.invalid_launches++;
  return last_error = cudaErrorInvalidConfiguration;
}

// The driver and the runtime number these alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return kMaxThreads;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrUnifiedAddressing: return 1;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

}  // namespace

#define GIVES(function, Type, value) \
  int function(Type* out) { return *out = value, 0; }
#define CREATES(function) GIVES(function, uintptr_t, new_handle())
#define COUNTS(function, counter) \
  int function() { return counts.counter++, 0; }

extern "C" {

// Errors

int cudaPeekAtLastError() { return last_error; }
int cudaGetLastError() {
  int error = last_error;
  last_error = 0;
  return error;
}
const char* cudaGetErrorString(int error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration";
}
const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorString(int error, const char** out) { return *out = cudaGetErrorString(error), 0; }

// The device

GIVES(cudaGetDeviceCount, int, 1)
GIVES(cuDeviceGetCount, int, 1)
GIVES(nvmlDeviceGetCount_v2, int, 1)
GIVES(cudaGetDevice, int, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cudaDriverGetVersion, int, kCudaVersion)
GIVES(cuDriverGetVersion, int, kCudaVersion)
GIVES(cudaRuntimeGetVersion, int, kCudaVersion)
GIVES(cuCtxGetCurrent, uintptr_t, 16)
GIVES(cuDevicePrimaryCtxRetain, uintptr_t, 16)

int cuDevicePrimaryCtxGetState(int, int* flags, int* active) { return *flags = 0, *active = 1, 0; }
int cudaDeviceGetAttribute(int* out, int which) { return *out = attribute(which), 0; }
int cuDeviceGetAttribute(int* out, int which) { return *out = attribute(which), 0; }

int cudaGetDeviceProperties(cudaDeviceProp* out) {
  memset(out, 0, sizeof *out);
  strcpy(out->name, "NVIDIA H100 80GB HBM3");
  out->totalGlobalMem = kMemory;
  out->major = attribute(cudaDevAttrComputeCapabilityMajor);
  out->warpSize = attribute(cudaDevAttrWarpSize);
  out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->regsPerBlock = out->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  out->maxThreadsPerBlock = kMaxThreads;
  out->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  out->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  out->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  out->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  out->unifiedAddressing = 1;
  for (int axis = 0; axis < 3; axis++) {
    out->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    out->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}

int cudaGetDriverEntryPoint(const char* name, void** out, uint64_t, int* missing) {
  *out = dlsym(RTLD_DEFAULT, name);
  if (missing) *missing = !*out;
  return 0;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** out, int, uint64_t, int* missing) {
  return cudaGetDriverEntryPoint(name, out, 0, missing);
}

// Streams and events

CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
GIVES(cudaEventElapsedTime, float, 50)
COUNTS(cudaStreamSynchronize, host_waits)
COUNTS(cudaDeviceSynchronize, host_waits)
COUNTS(cudaEventSynchronize, host_waits)

int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, 0; }
int cudaStreamIsCapturing(void*, int* status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void*, int* status) { return *status = 0; }

// Memory

GIVES(cuMemGetAllocationGranularity, size_t, kPage)
COUNTS(cudaMemsetAsync, launches)

int cudaMemGetInfo(size_t* free, size_t* all) { return *free = kMemory - used, *all = kMemory, 0; }
int cudaMalloc(char** out, size_t size) {
  return take(size) ? last_error : reserve(out, size, cudaMemoryTypeDevice);
}
int cudaFree(char* address) { return counts.host_waits++, release(address); }
int cudaHostAlloc(char** out, size_t size) { return reserve(out, size, cudaMemoryTypeHost); }
int cudaFreeHost(char* address) { return release(address); }
int cuMemAddressReserve(char** out, size_t size) {
  return reserve(out, size, cudaMemoryTypeDevice);
}
int cuMemCreate(size_t* handle, size_t size) { return take(*handle = size); }
int cuMemRelease(size_t handle) { return used -= handle, 0; }

int cudaPointerGetAttributes(cudaPointerAttributes* out, char* address) {
  out->type = type_of(address);
  out->device = 0;
  out->devicePointer = out->hostPointer = address;
  return 0;
}
int cuPointerGetAttribute(char** out, int, char* address) {
  *out = address;
  return address && !type_of(address) ? cudaErrorInvalidValue : 0;
}
int cuPointerGetAttributes(int count, int* which, void** outs, char* address) {
  constexpr int kMemoryType = 2, kDevicePointer = 3;
  for (int i = 0; i < count; i++) {
    if (which[i] == kMemoryType) *static_cast<int*>(outs[i]) = type_of(address);
    if (which[i] == kDevicePointer) *static_cast<char**>(outs[i]) = type_of(address) ? address : 0;
  }
  return 0;
}

// Only a few scalars carry their values. The host gets zeros for anything larger.
int cudaMemcpyAsync(char* to, char* from, size_t size) {
  counts.launches++;
  counts.pageable_copies += !type_of(to) || !type_of(from);
  if (size <= 64) {
    memmove(to, from, size);
  } else if (type_of(to) != cudaMemoryTypeDevice) {
    memset(to, 0, size);
  }
  return 0;
}
int cudaMemcpy(char* to, char* from, size_t size) {
  return counts.host_waits++, cudaMemcpyAsync(to, from, size);
}

// Kernels

CREATES(cuModuleLoad)
CREATES(cuModuleLoadData)
CREATES(cuModuleGetFunction)
CREATES(__cudaGetKernel)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuOccupancyMaxActiveClusters, int, 2)

void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}
int cuFuncGetAttribute(int* out, int which) {
  constexpr int kThreads = 0, kRegisters = 4;
  return *out = which == kThreads ? kMaxThreads : which == kRegisters ? 32 : 0, 0;
}
int cudaFuncGetAttributes(cudaFuncAttributes* out) {
  out->sharedSizeBytes = out->constSizeBytes = out->localSizeBytes = 0;
  out->maxThreadsPerBlock = kMaxThreads;
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = 90;
  return 0;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  return pending = {grid, block, shared, stream}, 0;
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pending.grid, *block = pending.block, *shared = pending.shared, *stream = pending.stream;
  return 0;
}
int cudaLaunchKernel(void*, dim3 grid, dim3 block) { return launch(grid, block); }
int __cudaLaunchKernel(void*, dim3 grid, dim3 block) { return launch(grid, block); }
int cudaLaunchKernelExC(dim3* config) { return launch(config[0], config[1]); }
int cuLaunchKernelEx(dim3* config) { return launch(config[0], config[1]); }
int cuLaunchKernel(void*, int x, int y, int z, int block_x, int block_y, int block_z) {
  return launch(dim3(x, y, z), dim3(block_x, block_y, block_z));
}

// cuBLAS

CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatrixLayoutCreate)
CREATES(cublasLtMatmulPreferenceCreate)
COUNTS(cublasLtMatmul, launches)
COUNTS(cublasGemmEx, launches)
COUNTS(cublasGemmStridedBatchedEx, launches)
COUNTS(cublasSgemm_v2, launches)
COUNTS(cublasSgemmStridedBatched, launches)
COUNTS(cublasSgemv_v2, launches)

size_t cublasLtGetVersion() { return kCublasVersion; }
int cublasGetVersion_v2(void*, int* out) { return *out = kCublasVersion, 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return *found = 1, 0;
}

}  // extern "C"
