// A stand-in for libcuda with two GPUs, which runs nothing and writes down what it is asked.
// Device memory is host memory. It is compiled against the real cuda.h, so it reads the real structs.
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int PyGILState_Check(void);

// Set and read by the tests.
char rec_log[1 << 22], rec_failing[64], rec_params[1024];
int rec_length, rec_status, rec_busy, rec_delay, rec_version = 13000, rec_pools = 1, rec_cluster = 16;
// Of each launch's shape, its tensor maps, and so many bytes of its parameter.
int rec_digested;
size_t rec_digest;
char rec_nodes[256][4096];  // the parameters of captured launches, from 1 on

static void digest(const void* bytes, int count) {
  for (int i = 0; i < count; ++i) rec_digest = (rec_digest + ((const char*)bytes)[i]) * 0x9E3779B97F4A7C15;
}

static __thread size_t contexts[16], depth;
static __thread int capture_mode;
int rec_capture_mode(void) { return capture_mode; }
static int lost;  // after a launch with as many threads as $REC_FATAL_THREADS
static pthread_mutex_t logging = PTHREAD_MUTEX_INITIALIZER;
static size_t handles = 0x100, capture_of[1 << 16], last_node[1 << 16], captures, nodes;
static CUhostFn destructors[64];
static void* destructor_data[64];
static int references[64];

#define CONTEXT (depth ? contexts[depth - 1] : 0)
#define N(handle) ((size_t)(handle))
#define CAPTURE(handle) capture_of[N(handle) & 0xffff]
#define LAST(handle) last_node[N(handle) & 0xffff]
#define NODE(number) rec_nodes[(number) % 256]
#define FRESH ((void*)__sync_add_and_fetch(&handles, 1))
#define LOG(format, ...)                                                                            \
  do {                                                                                              \
    pthread_mutex_lock(&logging);                                                                   \
    rec_length += sprintf(rec_log + rec_length % (sizeof rec_log - 256), format "\n", ##__VA_ARGS__); \
    pthread_mutex_unlock(&logging);                                                                 \
  } while (0)
#define UNSAFE_IN_CAPTURE \
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) LOG("unsafe")
#define NEEDS_CONTEXT \
  if (!CONTEXT) return CUDA_ERROR_INVALID_CONTEXT

static struct {
  const char* name;
  void* address;
} table[128];
static int entries;

#define DEFINE(function, parameters, ...)                              \
  static CUresult my_##function parameters {                           \
    if (!strcmp(rec_failing, #function)) return (CUresult)rec_status;  \
    __VA_ARGS__;                                                       \
    return CUDA_SUCCESS;                                               \
  }                                                                    \
  __attribute__((constructor)) static void add_##function(void) {      \
    table[entries].name = #function;                                   \
    table[entries++].address = my_##function;                          \
  }

static int attribute(CUdevice_attribute which) {
  return which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? 9
         : which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT              ? 132
         : which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 << 10
         : which == CU_DEVICE_ATTRIBUTE_CLOCK_RATE                        ? 1980000
         : which == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE                 ? 2619000
         : which == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH           ? 5120
         : which == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED            ? rec_pools
                                                                          : 0;
}

static unsigned launch_attribute(const CUlaunchConfig* config, CUlaunchAttributeID id) {
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == id) return config->attrs[i].value.clusterDim.x;
  }
  return 0;
}

static void release(size_t graph) {
  if (!--references[graph] && destructors[graph]) destructors[graph](destructor_data[graph]);
}

// clang-format off
DEFINE(cuGetErrorName, (CUresult e, const char** s), *s = e == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : e == 100 ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_OTHER")
DEFINE(cuGetErrorString, (CUresult e, const char** s), *s = "planted")
DEFINE(cuInit, (unsigned flags), LOG("init"))
DEFINE(cuDriverGetVersion, (int* version), *version = rec_version)
DEFINE(cuDeviceGetCount, (int* count), *count = 2)
DEFINE(cuDeviceGet, (CUdevice* d, int ordinal), *d = ordinal)
DEFINE(cuDeviceGetName, (char* name, int size, CUdevice d), strcpy(name, "Recorder"))
DEFINE(cuDeviceGetAttribute, (int* value, CUdevice_attribute a, CUdevice d), *value = attribute(a))
DEFINE(cuDeviceTotalMem, (size_t* bytes, CUdevice d), *bytes = 80ull << 30)
DEFINE(cuDevicePrimaryCtxRetain, (size_t* context, CUdevice d), *context = d + 1)
DEFINE(cuCtxGetCurrent, (size_t* context), *context = CONTEXT)
DEFINE(cuCtxGetDevice, (CUdevice* d), *d = CONTEXT - 1)
DEFINE(cuCtxPushCurrent, (size_t context), contexts[depth++] = context)
DEFINE(cuCtxPopCurrent, (size_t* context), *context = contexts[--depth])
DEFINE(cuCtxSynchronize, (void), NEEDS_CONTEXT; LOG("synchronize 0"))
DEFINE(cuStreamCreateWithPriority, (void** s, unsigned flags, int priority), NEEDS_CONTEXT; *s = FRESH)
DEFINE(cuStreamGetId, (void* s, size_t* id), *id = N(s) == 2 ? N(&depth) : N(s))
DEFINE(cuStreamDestroy, (void* s), UNSAFE_IN_CAPTURE; LOG("destroy %zu", N(s)))
DEFINE(cuStreamQuery, (void* s), if (rec_busy) return CUDA_ERROR_NOT_READY)
DEFINE(cuStreamSynchronize, (void* s), LOG("synchronize %zu", N(s)))
DEFINE(cuStreamWaitEvent, (void* s, void* e, unsigned flags),
       if (CAPTURE(s) && !CAPTURE(e)) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
       CAPTURE(s) = CAPTURE(e); if (LAST(e)) LAST(s) = ++nodes; LOG("wait %zu %zu", N(s), N(e)))
DEFINE(cuEventCreate, (void** e, unsigned flags), NEEDS_CONTEXT; *e = FRESH)
DEFINE(cuEventDestroy, (void* e), )
DEFINE(cuEventRecord, (void* e, void* s), CAPTURE(e) = CAPTURE(s); LAST(e) = CAPTURE(s); LOG("record %zu %zu", N(s), N(e)))
DEFINE(cuEventQuery, (void* e), if (lost) return CUDA_ERROR_ILLEGAL_ADDRESS; if (rec_busy) return CUDA_ERROR_NOT_READY)
DEFINE(cuEventSynchronize, (void* e), LOG("synchronize %zu", N(e)))
DEFINE(cuEventElapsedTime, (float* milliseconds, void* a, void* b), *milliseconds = 2)
DEFINE(cuStreamBeginCapture, (void* s, int mode), CAPTURE(s) = ++captures; LAST(s) = 0; references[captures] = 1)
DEFINE(cuStreamEndCapture, (void* s, size_t* graph), *graph = CAPTURE(s);
       for (size_t i = 0; i < 1 << 16; ++i) if (capture_of[i] == *graph) capture_of[i] = 0)
DEFINE(cuStreamIsCapturing, (void* s, int* status), if (s == CU_STREAM_PER_THREAD) { NEEDS_CONTEXT; } *status = CAPTURE(s) != 0)
#if CUDA_VERSION < 13000
#define EDGES
#else
#define EDGES void* edges,
#endif
DEFINE(cuStreamGetCaptureInfo, (void* s, int* status, size_t* id, size_t* graph, size_t** last, EDGES size_t* count),
       *status = CAPTURE(s) != 0; if (id) *id = *graph = CAPTURE(s);
       if (last) *last = &LAST(s), *count = LAST(s) != 0)
DEFINE(cuGraphKernelNodeGetParams, (size_t node, CUDA_KERNEL_NODE_PARAMS* p), static void* one; one = NODE(node); p->kernelParams = &one)
DEFINE(cuGraphKernelNodeSetParams, (size_t node, CUDA_KERNEL_NODE_PARAMS* p), memcpy(NODE(node), p->kernelParams[0], sizeof *rec_nodes))
DEFINE(cuThreadExchangeStreamCaptureMode, (int* mode), int old = capture_mode; capture_mode = *mode; *mode = old)
DEFINE(cuGraphInstantiateWithFlags, (size_t* ready, size_t graph, size_t flags), ++references[*ready = graph])
DEFINE(cuGraphLaunch, (size_t ready, void* s), LOG("replay %zu", N(s)))
DEFINE(cuGraphDestroy, (size_t graph), release(graph))
DEFINE(cuGraphExecDestroy, (size_t ready), UNSAFE_IN_CAPTURE; release(ready))
DEFINE(cuUserObjectCreate, (void** object, void* data, CUhostFn destroy), destructors[captures] = destroy; destructor_data[captures] = data)
DEFINE(cuGraphRetainUserObject, (void), )
DEFINE(cuMemPoolCreate, (void** pool, const CUmemPoolProps* p), if (p->location.id + 1 != CONTEXT) return CUDA_ERROR_INVALID_VALUE; *pool = FRESH)
DEFINE(cuMemPoolSetAttribute, (void), )
DEFINE(cuMemPoolTrimTo, (void), LOG("trim"))
DEFINE(cuMemGetInfo, (size_t* unused, size_t* total), *unused = 3ull << 30; *total = 80ull << 30)
DEFINE(cuMemAllocFromPoolAsync, (void** p, size_t n, void* pool, void* s), posix_memalign(p, 256, n); LOG("allocate %zu %zu", N(s), N(*p)))
DEFINE(cuMemFreeAsync, (void* p, void* s), if (CAPTURE(s)) return CUDA_ERROR_INVALID_VALUE; free(p); LOG("free %zu %zu", N(s), N(p)))
DEFINE(cuMemAlloc, (void** p, size_t n), posix_memalign(p, 256, n); LOG("allocate 0 %zu", N(*p)))
DEFINE(cuMemFree, (void* p), free(p); LOG("free 0 %zu", N(p)))
DEFINE(cuMemcpyHtoDAsync, (void* to, void* from, size_t n, void* s), memcpy(to, from, n); LOG("upload %zu", N(s)))
DEFINE(cuMemcpyDtoHAsync, (void* to, void* from, size_t n, void* s), memcpy(to, from, n); LOG("download %zu", N(s)))
DEFINE(cuMemsetD8Async, (void* to, unsigned char value, size_t n, void* s), memset(to, value, n); if (CAPTURE(s)) LAST(s) = ++nodes; LOG("clear %zu", N(s)))
DEFINE(cuPointerGetAttribute, (int* ordinal, int which, size_t p), if (p < 4096) return CUDA_ERROR_INVALID_VALUE; *ordinal = 0)
DEFINE(cuModuleLoadData, (void** module, const char* image), NEEDS_CONTEXT; if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE; *module = FRESH; LOG("load"))
DEFINE(cuModuleGetFunction, (void** function, void* module, const char* name), *function = module + strlen(name); LOG("plan"))
DEFINE(cuFuncGetAttribute, (int* value), *value = 0)
DEFINE(cuFuncSetAttribute, (void), )
DEFINE(cuOccupancyMaxActiveClusters, (int* count, void* f, const CUlaunchConfig* c), *count = launch_attribute(c, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) <= rec_cluster)
DEFINE(cuTensorMapEncodeTiled, (size_t* map, int type, unsigned rank, size_t address, size_t* sizes, size_t* strides, unsigned* box),
       memset(map, 0, 128), digest(sizes, 8 * rank), digest(strides, 8 * rank - 8), digest(box, 4 * rank);
       if (N(map) % 64 || address % 16 || strides[0] % 16 || box[0] > 256 || box[1] > 256) return CUDA_ERROR_INVALID_VALUE;
       map[0] = address; LOG("map %zu %zu %zu %zu", address, sizes[0], sizes[1], strides[0]))
DEFINE(cuLaunchKernelEx, (const CUlaunchConfig* c, void* f, void** params), NEEDS_CONTEXT;
       if (getenv("REC_FATAL_THREADS")) lost |= atoi(getenv("REC_FATAL_THREADS")) == c->blockDimX;
       if (CAPTURE(c->hStream)) memcpy(NODE(LAST(c->hStream) = ++nodes), params[0], sizeof *rec_nodes);
       if (rec_delay) usleep(rec_delay);
       memcpy(rec_params, params[0], sizeof rec_params);
       digest(params[0], rec_digested), digest(&c->gridDimX, 7 * sizeof c->gridDimX), digest(&f, sizeof f);
       LOG("launch %zu %zu %u %u %u %u %d", N(c->hStream), CONTEXT - 1, c->gridDimX, c->blockDimX,
           launch_attribute(c, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION),
           launch_attribute(c, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION), PyGILState_Check()))
// clang-format on

CUresult cuGetProcAddress_v2(const char* name, void** address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* found) {
  *address = strcmp(name, "cuGetProcAddress") ? NULL : cuGetProcAddress_v2;
  for (int i = 0; i < entries; ++i) {
    if (!strcmp(table[i].name, name)) *address = table[i].address;
  }
  if (found) *found = *address ? 0 : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
