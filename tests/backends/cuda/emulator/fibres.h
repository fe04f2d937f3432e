// CUDA's built-ins on the host. Each thread of a block is a fibre that runs until a barrier or a warp
// exchange. A warp runs as far ahead of the others as possible, so a missing barrier gives a wrong result.

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)

namespace fibres {

enum State { READY, AT_WARP, AT_BLOCK, DONE };
enum ErrorCode { NONE, DIVERGENT_BARRIER, SHARED_OVERRUN, MISALIGNED, TOO_MANY_THREADS };

constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 16;
constexpr int SHARED_BYTES = 256 << 10, GUARD_BYTES = 16 << 10;

// Takes the arguments of a kernel's __launch_bounds__.
constexpr int get_max_threads(int threads = MAX_THREADS, int = 1) { return threads; }

struct Fibre {
    jmp_buf context;
    State state;
    int exchange_count;
};

static Fibre threads[MAX_THREADS];
static int fibre_count;
static jmp_buf scheduler;
static ErrorCode error_code;
static void (*kernel_body)();
typedef unsigned long long Word;
static Word exchange_buffers[MAX_THREADS / 32][2][32];

}  // namespace fibres

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

// The device faults on a misaligned vector, so copies check their addresses.
struct alignas(16) float4 {
    float x, y, z, w;
    float4() = default;
    float4(float x, float y, float z, float w) : x(x), y(y), z(z), w(w) {}
    float4(const float4& other) : x(other.x), y(other.y), z(other.z), w(other.w) { check_alignment(&other); }
    void operator=(const float4& other) {
        check_alignment(this);
        x = other.x, y = other.y, z = other.z, w = other.w;
    }
    static void check_alignment(const void* address) {
        asm("" : "+r"(address));
        if (__builtin_expect(size_t(address) % 16, 0)) fibres::error_code = fibres::MISALIGNED;
    }
};

float4 shared_memory[(fibres::SHARED_BYTES + fibres::GUARD_BYTES) / 16];

namespace fibres {

__attribute__((noinline)) static void suspend_fibre(State state) {
    threads[threadIdx.x].state = state;
    if (!_setjmp(threads[threadIdx.x].context)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume_fibre(int thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(threads[thread].context, 1);
}

static void run_fibre_loop() {
    for (;;) suspend_fibre(DONE), kernel_body();
}

// ucontext only starts a fibre, since each of its switches costs a system call.
__attribute__((noinline)) static void create_fibre(int thread) {
    static char stacks[MAX_THREADS][STACK_BYTES + 192];  // staggered across cache sets
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = stacks[thread], start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, run_fibre_loop, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&start);
}

static State run_warp(int first_thread, int lane_xor_mask) {
    for (;;) {
        for (int lane = 0; lane < 32; ++lane) resume_fibre(first_thread + (lane ^ lane_xor_mask));
        for (int lane = 1; lane < 32; ++lane)
            if (threads[first_thread + lane].state != threads[first_thread].state)
                return error_code = DIVERGENT_BARRIER, DONE;
        if (threads[first_thread].state != AT_WARP) return threads[first_thread].state;
    }
}

static void run_block(bool is_reversed) {
    const int n_warps = blockDim.x / 32;
    for (int n_done = 0; !n_done;) {
        for (int warp = 0; warp < n_warps; ++warp)
            n_done += run_warp(32 * (is_reversed ? n_warps - 1 - warp : warp), is_reversed ? 31 : 0) == DONE;
        if (n_done && n_done < n_warps) error_code = DIVERGENT_BARRIER;
    }
}

static ErrorCode run_grid(unsigned n_blocks, int n_threads, int shared_bytes, bool is_reversed) {
    unsigned char* shared = reinterpret_cast<unsigned char*>(shared_memory);
    gridDim.x = n_blocks, blockDim.x = n_threads, error_code = NONE;
    while (fibre_count < n_threads) create_fibre(fibre_count++);
    for (int thread = 0; thread < n_threads; ++thread) threads[thread].exchange_count = 0;
    memset(shared + shared_bytes, 0xff, GUARD_BYTES);
    for (unsigned block = 0; block < n_blocks && !error_code; ++block) {
        blockIdx.x = is_reversed ? n_blocks - 1 - block : block;
        memset(shared, 0xff, shared_bytes);  // NaN, or -1
        run_block(is_reversed);
    }
    for (int offset = 0; offset < GUARD_BYTES; ++offset)
        if (shared[shared_bytes + offset] != 0xff) error_code = SHARED_OVERRUN;
    if (error_code) fibre_count = 0;  // some fibres are still suspended inside the kernel
    return error_code;
}

// Returns every lane's value. Double-buffered, as a lane can be one exchange ahead of the others.
template <class T>
static const T* exchange_values(T value) {
    static_assert(sizeof value == 4 || sizeof value == 8);
    const int buffer_index = threads[threadIdx.x].exchange_count++ % 2;
    T* values = reinterpret_cast<T*>(exchange_buffers[threadIdx.x / 32][buffer_index]);
    values[threadIdx.x % 32] = value;
    suspend_fibre(AT_WARP);
    return values;
}

}  // namespace fibres

inline void __syncthreads() { fibres::suspend_fibre(fibres::AT_BLOCK); }
inline void __syncwarp() { fibres::suspend_fibre(fibres::AT_WARP); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) { return fibres::exchange_values(value)[lane]; }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ lane_mask);
}

template <class T>
unsigned __match_any_sync(unsigned, T value) {
    const T* values = fibres::exchange_values(value);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= unsigned(values[lane] == value) << lane;
    return bits;
}

inline unsigned __ballot_sync(unsigned, int predicate) {
    const unsigned* values = fibres::exchange_values(unsigned(predicate != 0));
    unsigned bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= values[lane] << lane;
    return bits;
}

template <class T>
T min(T a, T b) { return b < a ? b : a; }

inline unsigned __reduce_min_sync(unsigned, unsigned value) {
    const unsigned* values = fibres::exchange_values(value);
    for (int lane = 0; lane < 32; ++lane) value = min(value, values[lane]);
    return value;
}

template <class T>
T atomicAdd(T* address, T value) { return (*address += value) - value; }

inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fabsf(float a) { return __builtin_fabsf(a); }
inline float fmaxf(float a, float b) { return a < b ? b : a; }
inline double floor(double a) { return __builtin_floor(a); }
inline float sqrtf(float a) { return __builtin_sqrtf(a); }
inline int __float2int_rn(float a) { return int(__builtin_rintf(a)); }
inline float __int_as_float(int a) { return __builtin_bit_cast(float, a); }
inline int __float_as_int(float a) { return __builtin_bit_cast(int, a); }
inline int __ffs(unsigned a) { return __builtin_ffs(a); }
inline int __popc(unsigned a) { return __builtin_popcount(a); }
