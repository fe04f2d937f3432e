// Prepended to every kernel file. NVRTC has no standard headers, so none is included.
//
// backends/protocol.py defines the arithmetic. Kernels are compiled with --fmad=false, so only an explicit
// fmaf is fused and results are bit-identical to the CPU's.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

#define DEVICE __device__ __forceinline__

constexpr int WARP_SIZE = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

enum Metric { MANHATTAN = 1, EUCLIDEAN = 2, CHEBYSHEV = 3, COSINE = 4 };

// How one marker is accumulated into a score. SUM_SQUARES_SKIP_NAN ignores a NaN value.
enum Reduction { SUM_PRODUCTS, SUM_SQUARES, SUM_SQUARES_SKIP_NAN, SUM_ABSOLUTE, MAX_ABSOLUTE };

// Dynamic shared memory: its size is set at launch, and each kernel defines its own layout.
extern __shared__ float4 shared_memory[];

DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE int get_lane_index() { return threadIdx.x % WARP_SIZE; }
DEVICE int get_warp_index() { return threadIdx.x / WARP_SIZE; }
DEVICE float4 load_float4(const float* source) { return *reinterpret_cast<const float4*>(source); }

template <Reduction REDUCTION>
DEVICE float add_marker(float score, float value, float reference) {
    if (REDUCTION == SUM_PRODUCTS) return fmaf(value, reference, score);
    const float delta = value - reference;
    if (REDUCTION == SUM_SQUARES) return fmaf(delta, delta, score);
    if (REDUCTION == SUM_SQUARES_SKIP_NAN) return value == value ? fmaf(delta, delta, score) : score;
    return REDUCTION == SUM_ABSOLUTE ? score + fabsf(delta) : fmaxf(score, fabsf(delta));
}

// Returns the reduction over marker differences for `metric`, which must not be COSINE.
__host__ __device__ constexpr Reduction get_distance_reduction(int metric) {
    return metric == MANHATTAN ? SUM_ABSOLUTE : metric == CHEBYSHEV ? MAX_ABSOLUTE : SUM_SQUARES;
}

// Returns the random row index for `step`: int(u * n_cells), with the uniform value u of core/rng.py.
DEVICE i64 sample_row(u64 key, i64 step, i64 n_cells) {
    u64 bits = key + (u64(step) + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    bits ^= bits >> 31;
    return i64(double(bits >> 11) * 0x1p-53 * double(n_cells));
}
