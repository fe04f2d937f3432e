// Kohonen's online SOM training, with one block per map and one thread per node. Requires common.cuh.
//
// METRIC        a Metric
// SHARED_CODES  1 if the codes are in shared memory during a launch, 0 if they are in `scratch_codes`
//
// Steps are sequential, so one map is latency-bound, and the GPU is saturated only by many maps.
// Markers are zero-padded to a multiple of 4. The padding changes no sum and remains zero.

constexpr int BATCH_STEPS = 16;  // steps whose cells and rates are prefetched together

struct StepBatch {
    u64 warp_minima[2][WARP_SIZE];  // double-buffered by step parity, so that each step needs one barrier
    i64 rows[BATCH_STEPS];
    double radii[BATCH_STEPS];
    float rates[BATCH_STEPS];
};

DEVICE u32 reduce_warp_min(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_min_sync(ALL_LANES, value);
#else
    for (int lane_mask = 1; lane_mask < WARP_SIZE; lane_mask *= 2)
        value = min(value, __shfl_xor_sync(ALL_LANES, value, lane_mask));
    return value;
#endif
}

// Maps `score` to an unsigned integer, preserving order.
DEVICE u32 make_sort_key(float score) {
    const u32 bits = __float_as_int(score);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

template <Reduction REDUCTION>
DEVICE float add_vector(float score, const float4& x, const float4& w) {
    score = add_marker<REDUCTION>(add_marker<REDUCTION>(score, x.x, w.x), x.y, w.y);
    return add_marker<REDUCTION>(add_marker<REDUCTION>(score, x.z, w.z), x.w, w.w);
}

// `code` consists of `n_vectors` float4 vectors, which are `pitch` floats apart.
DEVICE float compute_score(const float* cell, const float* code, int pitch, int n_vectors) {
    float score = 0.f, squared_norm = 0.f;
#pragma unroll 2
    for (int vector = 0; vector < n_vectors; ++vector) {
        const float4 x = load_float4(cell + 4 * vector), w = load_float4(code + vector * pitch);
        score = add_vector<METRIC == COSINE ? SUM_PRODUCTS : get_distance_reduction(METRIC)>(score, x, w);
        if (METRIC == COSINE) squared_norm = add_vector<SUM_PRODUCTS>(squared_norm, w, w);
    }
    if (METRIC != COSINE) return score;
    return 0.f - (squared_norm > 0.f ? score / sqrtf(squared_norm) : 0.f);
}

DEVICE void update_code(const float* cell, float* code, int pitch, int n_vectors, float rate) {
#pragma unroll 2
    for (int vector = 0; vector < n_vectors; ++vector) {
        const float4 x = load_float4(cell + 4 * vector), w = load_float4(code + vector * pitch);
        *reinterpret_cast<float4*>(code + vector * pitch) =
            make_float4(fmaf(rate, x.x - w.x, w.x), fmaf(rate, x.y - w.y, w.y), fmaf(rate, x.z - w.z, w.z),
                        fmaf(rate, x.w - w.w, w.w));
    }
}

// Returns the index of the first thread with the lowest `score`. Every thread of the block must call this.
DEVICE int reduce_block_argmin(u32 score, u64* warp_minima) {
    const u32 min_score = reduce_warp_min(score);
    const u32 min_lanes = __ballot_sync(ALL_LANES, score == min_score);
    if (get_lane_index() == 0)
        warp_minima[get_warp_index()] = u64(min_score) << 32 | (threadIdx.x + __ffs(min_lanes) - 1);
    __syncthreads();
    u64 min_key = warp_minima[0];
#pragma unroll 4
    for (int warp = 1; warp < blockDim.x / WARP_SIZE; ++warp) min_key = min(min_key, warp_minima[warp]);
    return u32(min_key);
}

// Runs up to `max_steps` steps of each map, skipping its first `step_offset` steps.
extern "C" __global__ void __launch_bounds__(1024, 1)
train_online_som(const float* __restrict__ cells, i64 n_cells, int n_markers, float* codes,
                 const int* __restrict__ map_sizes, int n_nodes, const i64* __restrict__ total_steps,
                 const double* __restrict__ alphas, const double* __restrict__ radii,
                 const int* __restrict__ node_distances, const u64* __restrict__ rng_keys,
                 const i64* __restrict__ start_steps, const i64* __restrict__ stop_steps, i64 step_offset,
                 i64 max_steps, float* scratch_codes) {
    const i64 map = blockIdx.x, start = start_steps[map] + step_offset;
    const i64 stop = min(stop_steps[map], start + max_steps);
    if (start >= stop) return;
    const int node = threadIdx.x, n_vectors = (n_markers + 3) / 4, width = 4 * n_vectors, pitch = 4 * n_nodes;
    const bool is_valid = node < map_sizes[map];

    StepBatch& batch = *reinterpret_cast<StepBatch*>(shared_memory);
    float* batch_cells = reinterpret_cast<float*>(&batch + 1);
    float* code =
        (SHARED_CODES ? batch_cells + BATCH_STEPS * width : scratch_codes + map * n_nodes * width) + 4 * node;
    float* global_code = codes + (map * n_nodes + node) * n_markers;
    const int* grid_distances = node_distances + map * n_nodes * n_nodes + node;
    if (is_valid)
        for (int marker = 0; marker < width; ++marker)
            code[marker / 4 * pitch + marker % 4] = marker < n_markers ? global_code[marker] : 0.f;

    for (i64 batch_start = start; batch_start < stop; batch_start += BATCH_STEPS) {
        const int n_steps = min(i64(BATCH_STEPS), stop - batch_start);
        __syncthreads();
        if (node < n_steps) {
            const double progress = double(batch_start + node) / double(total_steps[map]);
            batch.rows[node] = sample_row(rng_keys[map], batch_start + node, n_cells);
            batch.rates[node] = alphas[2 * map] - (alphas[2 * map] - alphas[2 * map + 1]) * progress;
            batch.radii[node] = radii[2 * map] - (radii[2 * map] - radii[2 * map + 1]) * progress;
        }
        __syncthreads();
#pragma unroll 4
        for (int index = threadIdx.x; index < n_steps * width; index += blockDim.x) {
            const int marker = index % width;
            batch_cells[index] =
                marker < n_markers ? cells[batch.rows[index / width] * n_markers + marker] : 0.f;
        }
        __syncthreads();
        for (int step = 0; step < n_steps; ++step) {
            const float* cell = batch_cells + step * width;
            const u32 score = is_valid ? make_sort_key(compute_score(cell, code, pitch, n_vectors)) : ~0u;
            const int nearest_node = reduce_block_argmin(score, batch.warp_minima[step % 2]);
            if (is_valid && grid_distances[nearest_node * n_nodes] <= batch.radii[step])
                update_code(cell, code, pitch, n_vectors, batch.rates[step]);
        }
    }
    if (is_valid)
        for (int marker = 0; marker < n_markers; ++marker)
            global_code[marker] = code[marker / 4 * pitch + marker % 4];
}
