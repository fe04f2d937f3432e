// Nearest-code search, alone or fused with per-node sums. Requires common.cuh and tile.cuh.
//
// METRIC           a Metric
// QUAD_ROWS        see tile.cuh
// SHARED_CODEBOOK  1 if each block copies the codebook to shared memory, 0 if it reads it through the cache
//
// A codebook is [group][1 + marker][GROUP_SIZE]. The first row of a group contains the initial scores, which
// are infinite for padding.

constexpr int MAX_THREADS = SHARED_CODEBOOK ? 384 : 256;  // pending global loads need more registers
constexpr Reduction SCORE_REDUCTION =
    METRIC == EUCLIDEAN || METRIC == COSINE ? SUM_PRODUCTS : get_distance_reduction(METRIC);

// Shared memory has no 64-bit atomic add, so a block sums the two 16-bit halves of each value in 32-bit
// words. They must be flushed to global memory after this many cells, or they could overflow.
constexpr int CELLS_PER_FLUSH = 1 << 16;

DEVICE int count_groups(int n_nodes) { return (n_nodes + GROUP_SIZE - 1) / GROUP_SIZE; }
DEVICE int get_group_stride(int n_markers) { return (1 + n_markers) * GROUP_SIZE; }
DEVICE float get_origin(const float* center, int marker) {
    return METRIC == EUCLIDEAN ? center[marker] : 0.f;
}

// Packs `codes` into `codebooks`, with one thread per node of each map. If `map_sizes` is null, no node is
// padding. Unless null, `sums` and `counts` are zeroed for compute_code_sums, which saves two launches.
extern "C" __global__ void pack_codes(const float* __restrict__ codes, const int* __restrict__ map_sizes,
                                      const float* __restrict__ center, i64 n_maps, int n_nodes,
                                      int n_markers, float* __restrict__ codebooks, i64* __restrict__ sums,
                                      i64* __restrict__ counts) {
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    const int n_padded_nodes = count_groups(n_nodes) * GROUP_SIZE;
    const i64 map = thread / n_padded_nodes;
    const int node = thread % n_padded_nodes;
    if (sums) {
        const i64 n_threads = i64(gridDim.x) * blockDim.x;
        for (i64 index = thread; index < n_maps * n_nodes * n_markers; index += n_threads) sums[index] = 0;
        if (thread < n_maps * n_nodes) counts[thread] = 0;
    }
    if (map >= n_maps) return;
    float* column = codebooks + thread / GROUP_SIZE * get_group_stride(n_markers) + node % GROUP_SIZE;
    if (node >= (map_sizes ? map_sizes[map] : n_nodes)) {
        column[0] = infinity();
        for (int marker = 0; marker < n_markers; ++marker) column[(1 + marker) * GROUP_SIZE] = 0.f;
        return;
    }
    const float* code = codes + (map * n_nodes + node) * n_markers;
    float squared_norm = 0.f;
    for (int marker = 0; marker < n_markers; ++marker) {
        const float weight = code[marker] - get_origin(center, marker);
        squared_norm = fmaf(weight, weight, squared_norm);
    }
    column[0] = METRIC == EUCLIDEAN ? 0.5f * squared_norm : 0.f;
    for (int marker = 0; marker < n_markers; ++marker) {
        float weight = code[marker] - get_origin(center, marker);
        if (METRIC == EUCLIDEAN) weight = -weight;
        if (METRIC == COSINE) weight = squared_norm > 0.f ? -(weight / sqrtf(squared_norm)) : 0.f;
        column[(1 + marker) * GROUP_SIZE] = weight;
    }
}

// The layout of shared memory: each warp's cell offsets, nearest nodes and tile; the codebook; the sums.
struct Workspace {
    i64* cell_offsets;
    int* nearest_nodes;
    float* tile;
    float* free_memory;

    DEVICE explicit Workspace(int n_markers) {
        float* block_memory = reinterpret_cast<float*>(shared_memory);
        const int floats_per_warp = 3 * TILE_SIZE + n_markers * TILE_PITCH;
        float* warp_memory = block_memory + get_warp_index() * floats_per_warp;
        cell_offsets = reinterpret_cast<i64*>(warp_memory);
        nearest_nodes = reinterpret_cast<int*>(warp_memory + 2 * TILE_SIZE);
        tile = warp_memory + 3 * TILE_SIZE;
        free_memory = block_memory + blockDim.x / WARP_SIZE * floats_per_warp;
    }

    // Returns `codebook`, or its copy in shared memory, which is valid after the block's next barrier.
    DEVICE const float* load_codebook(const float* __restrict__ codebook, int n_floats) {
        if (!SHARED_CODEBOOK) return codebook;
        float* shared_copy = free_memory;
        free_memory += n_floats;
        for (int index = 4 * threadIdx.x; index < n_floats; index += 4 * blockDim.x)
            *reinterpret_cast<float4*>(shared_copy + index) = load_float4(codebook + index);
        return shared_copy;
    }

    // Selects row get_row(slot) for each of the first `n_valid` slots. Later slots repeat the last row.
    template <class GetRow>
    DEVICE void select_rows(int n_valid, int n_markers, GetRow get_row) const {
        for (int slot = get_lane_index(); slot < TILE_SIZE; slot += WARP_SIZE)
            cell_offsets[slot] = get_row(min(slot, n_valid - 1)) * n_markers;
        __syncwarp();
    }

    template <class Transform>
    DEVICE void fill_tile(const float* __restrict__ cells, int n_markers, Transform transform) const {
        stage_tile(tile, cells, n_markers, [this](int slot) { return cell_offsets[slot]; }, transform);
    }
};

// Updates `min_scores` and `nodes` with COLUMNS / 4 groups, starting at `group`. `nodes` are relative to
// this lane's first node, which saves registers.
template <int COLUMNS>
DEVICE void search_groups(float (&min_scores)[QUAD_ROWS], int (&nodes)[QUAD_ROWS], const float* tile,
                          const float* codebook, int group, int n_markers) {
    const int group_stride = get_group_stride(n_markers);
    float initial_scores[COLUMNS], scores[QUAD_ROWS][COLUMNS];
    codebook += group * group_stride;
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 4)
        unpack_float4(initial_scores + column, codebook + column / 4 * group_stride + get_reference_index(0));
#pragma unroll
    for (int row = 0; row < QUAD_ROWS; ++row)
#pragma unroll
        for (int column = 0; column < COLUMNS; ++column) scores[row][column] = initial_scores[column];
    add_markers<SCORE_REDUCTION>(scores, tile, codebook + GROUP_SIZE, group_stride, n_markers);
#pragma unroll
    for (int row = 0; row < QUAD_ROWS; ++row)
#pragma unroll
        for (int column = 0; column < COLUMNS; ++column)
            if (scores[row][column] < min_scores[row]) {
                min_scores[row] = scores[row][column];
                nodes[row] = (group + column / 4) * GROUP_SIZE + column % 4;
            }
}

// Stages the selected cells minus the origin, and fills `workspace.nearest_nodes`.
DEVICE void assign_nodes(const Workspace& workspace, const float* __restrict__ cells,
                         const float* __restrict__ center, const float* codebook, int n_groups,
                         int n_markers) {
    workspace.fill_tile(cells, n_markers,
                        [=](float value, int, int marker) { return value - get_origin(center, marker); });
    float min_scores[QUAD_ROWS];
    int nodes[QUAD_ROWS];
#pragma unroll
    for (int row = 0; row < QUAD_ROWS; ++row) min_scores[row] = infinity(), nodes[row] = 0;
    int group = 0;
    for (; group + 1 < n_groups; group += 2)
        search_groups<8>(min_scores, nodes, workspace.tile, codebook, group, n_markers);
    if (group < n_groups) search_groups<4>(min_scores, nodes, workspace.tile, codebook, group, n_markers);
#pragma unroll
    for (int row = 0; row < QUAD_ROWS; ++row) {
        nodes[row] += get_reference_index(0);
#pragma unroll
        for (int lane_mask = 1; lane_mask < 4; lane_mask *= 2) {
            const float score = __shfl_xor_sync(ALL_LANES, min_scores[row], lane_mask);
            const int node = __shfl_xor_sync(ALL_LANES, nodes[row], lane_mask);
            if (score < min_scores[row] || (score == min_scores[row] && node < nodes[row]))
                min_scores[row] = score, nodes[row] = node;
        }
        if (get_quad_lane() == 0) workspace.nearest_nodes[get_tile_slot(row)] = nodes[row];
    }
    __syncwarp();
}

// `cell` is a tile column: the cell's values for COSINE, and otherwise their differences from `code`.
DEVICE float compute_distance(const float* cell, const float* __restrict__ code, int n_markers) {
    float total = 0.f, cell_squared_norm = 0.f, code_squared_norm = 0.f;
    for (int marker = 0; marker < n_markers; ++marker) {
        const float value = cell[marker * TILE_PITCH];
        if (METRIC == COSINE) {
            total = fmaf(value, code[marker], total);
            cell_squared_norm = fmaf(value, value, cell_squared_norm);
            code_squared_norm = fmaf(code[marker], code[marker], code_squared_norm);
        } else {
            total = add_marker<get_distance_reduction(METRIC)>(total, value, 0.f);
        }
    }
    if (METRIC != COSINE) return METRIC == EUCLIDEAN ? sqrtf(total) : total;
    const float norm_product = sqrtf(cell_squared_norm) * sqrtf(code_squared_norm);
    return 1.f - (norm_product > 0.f ? total / norm_product : 0.f);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
find_nearest_codes(const float* __restrict__ cells, i64 n_cells, int n_markers,
                   const float* __restrict__ codes, const float* __restrict__ global_codebook, int n_nodes,
                   const float* __restrict__ center, int* __restrict__ labels,
                   float* __restrict__ distances) {
    Workspace workspace(n_markers);
    const float* codebook =
        workspace.load_codebook(global_codebook, count_groups(n_nodes) * get_group_stride(n_markers));
    __syncthreads();
    // Adjacent tiles go to different blocks, so that a small input still uses many multiprocessors.
    const i64 stride = i64(gridDim.x) * (blockDim.x / WARP_SIZE) * TILE_SIZE;
    for (i64 start = (i64(get_warp_index()) * gridDim.x + blockIdx.x) * TILE_SIZE; start < n_cells;
         start += stride) {
        const int n_valid = min(i64(TILE_SIZE), n_cells - start);
        workspace.select_rows(n_valid, n_markers, [=](int slot) { return start + slot; });
        assign_nodes(workspace, cells, center, codebook, count_groups(n_nodes), n_markers);
        if (METRIC != COSINE)
            workspace.fill_tile(cells, n_markers, [=](float value, int slot, int marker) {
                return value - codes[workspace.nearest_nodes[slot] * n_markers + marker];
            });
        for (int slot = get_lane_index(); slot < n_valid; slot += WARP_SIZE) {
            const int node = workspace.nearest_nodes[slot];
            labels[start + slot] = node;
            distances[start + slot] =
                compute_distance(workspace.tile + slot, codes + node * n_markers, n_markers);
        }
    }
}

// Calls add_value(index in a map's sums, fixed-point value) for each value of the tile's first `n_valid`
// cells.
template <class AddValue>
DEVICE void add_cells(const Workspace& workspace, int n_valid, const float* __restrict__ center,
                      const float* __restrict__ scale, int n_markers, AddValue add_value) {
    int sum_offsets[LOADS_PER_MARKER];
#pragma unroll
    for (int load = 0; load < LOADS_PER_MARKER; ++load)
        sum_offsets[load] = workspace.nearest_nodes[get_load_slot(load)] * n_markers;
#pragma unroll 1
    for (int marker = get_first_load_marker(); marker < n_markers; marker += 8) {
        const float shift = METRIC == EUCLIDEAN ? 0.f : center[marker], factor = scale[marker];
        int values[LOADS_PER_MARKER];
#pragma unroll
        for (int load = 0; load < LOADS_PER_MARKER; ++load)
            values[load] =
                __float2int_rn((workspace.tile[marker * TILE_PITCH + get_load_slot(load)] - shift) * factor);
#pragma unroll
        for (int load = 0; load < LOADS_PER_MARKER; ++load)
            add_value(sum_offsets[load] + marker, 4 * load < n_valid - get_load_slot(0) ? values[load] : 0);
    }
}

// Each map has `blocks_per_map` blocks. If `rng_keys` is null, every cell is used once. `sums` and `counts`
// must be zero on entry. Integer addition is associative, so the order of the atomics has no effect.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
compute_code_sums(const float* __restrict__ cells, i64 n_cells, int n_markers,
                  const float* __restrict__ codebooks, const int* __restrict__ map_sizes, int n_nodes,
                  const float* __restrict__ center, const float* __restrict__ scale,
                  const u64* __restrict__ rng_keys, const i64* __restrict__ start_steps,
                  const i64* __restrict__ stop_steps, int blocks_per_map, int has_shared_sums, i64* sums,
                  i64* counts) {
    const i64 map = blockIdx.x / blocks_per_map;
    const i64 stop = rng_keys ? stop_steps[map] : n_cells;
    i64 block_start = (rng_keys ? start_steps[map] : 0) + i64(blockIdx.x % blocks_per_map) * TILE_SIZE;
    if (block_start >= stop) return;

    Workspace workspace(n_markers);
    const int map_size = map_sizes[map], n_groups = count_groups(map_size);
    const int n_sums = has_shared_sums ? map_size * n_markers : 0;
    const float* codebook =
        workspace.load_codebook(codebooks + map * count_groups(n_nodes) * get_group_stride(n_markers),
                                n_groups * get_group_stride(n_markers));
    u32* block_counts = reinterpret_cast<u32*>(workspace.free_memory);
    u32* low_sums = block_counts + map_size;
    int* high_sums = reinterpret_cast<int*>(low_sums + n_sums);
    u64* map_sums = reinterpret_cast<u64*>(sums) + map * n_nodes * n_markers;
    u64* map_counts = reinterpret_cast<u64*>(counts) + map * n_nodes;

    const int n_warps = blockDim.x / WARP_SIZE;
    // A flush interval has CELLS_PER_FLUSH steps per block of the map, so offsets within it fit in 32 bits.
    const int stride = blocks_per_map * TILE_SIZE, flush_interval = stride * (CELLS_PER_FLUSH / TILE_SIZE);
    for (; block_start < stop; block_start += flush_interval) {
        for (int node = threadIdx.x; node < map_size; node += blockDim.x) block_counts[node] = 0;
        for (int index = threadIdx.x; index < n_sums; index += blockDim.x)
            low_sums[index] = high_sums[index] = 0;
        __syncthreads();
        const int n_steps = min(i64(flush_interval), stop - block_start);
        for (int offset = get_warp_index() * stride; offset < n_steps; offset += n_warps * stride) {
            const int n_valid = min(TILE_SIZE, n_steps - offset);
            workspace.select_rows(n_valid, n_markers, [=](int slot) {
                const i64 step = block_start + (offset + slot);
                return rng_keys ? sample_row(rng_keys[map], step, n_cells) : step;
            });
            assign_nodes(workspace, cells, center, codebook, n_groups, n_markers);
            for (int slot = get_lane_index(); slot < n_valid; slot += WARP_SIZE)
                atomicAdd(block_counts + workspace.nearest_nodes[slot], 1u);
            if (has_shared_sums)
                add_cells(workspace, n_valid, center, scale, n_markers, [=](int index, int value) {
                    atomicAdd(low_sums + index, u32(value) & 0xffff);
                    atomicAdd(high_sums + index, value >> 16);
                });
            else
                add_cells(workspace, n_valid, center, scale, n_markers,
                          [=](int index, int value) { atomicAdd(map_sums + index, u64(i64(value))); });
        }
        __syncthreads();
        for (int node = threadIdx.x; node < map_size; node += blockDim.x)
            if (block_counts[node]) atomicAdd(map_counts + node, u64(block_counts[node]));
        for (int index = threadIdx.x; index < n_sums; index += blockDim.x)
            if (const i64 sum = i64(high_sums[index]) * 65536 + low_sums[index])
                atomicAdd(map_sums + index, u64(sum));
    }
}
