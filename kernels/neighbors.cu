// Exact k-nearest-neighbour search and voting, over all references or over selected inverted lists.
// Requires common.cuh and tile.cuh.
//
// QUAD_ROWS  see tile.cuh
//
// A block is one warp with one tile of queries. Each query's k nearest candidates form a max-heap in shared
// memory, [rank][TILE_SIZE], which one lane updates. A key has the bits of a squared distance in its high
// word and the reference's index in its low word, so ties go to the lowest index in any scan order.

constexpr int PASS_SIZE = 2 * GROUP_SIZE;  // references scored per pass
// To save shared memory, scores are buffered for at most one query per lane.
constexpr int SCORE_PITCH = 8 * VECTOR_WIDTH + 4;
constexpr u64 EMPTY_KEY = 0x7f8000007fffffffull;

DEVICE float get_key_distance(u64 key) { return __int_as_float(key >> 32); }
DEVICE int get_key_index(u64 key) { return u32(key); }

// Copies `row` of `references` to `slot`. Unless `is_valid`, the slot is padding and has the index -1.
DEVICE void pack_row(const float* __restrict__ references, int n_markers, i64 row, bool is_valid, i64 slot,
                     float* __restrict__ packed_values, int* __restrict__ packed_indices) {
    packed_indices[slot] = is_valid ? row : -1;
    for (int marker = 0; marker < n_markers; ++marker)
        packed_values[(slot / GROUP_SIZE * n_markers + marker) * GROUP_SIZE + slot % GROUP_SIZE] =
            is_valid ? references[row * n_markers + marker] : 0.f;
}

// One thread per slot; `n_slots` is a multiple of PASS_SIZE. `stride` is coprime to `n_references` and
// permutes the references, because in sorted order each one could cause a heap update.
extern "C" __global__ void pack_references(const float* __restrict__ references, i64 n_references,
                                           int n_markers, i64 stride, i64 n_slots,
                                           float* __restrict__ packed_values,
                                           int* __restrict__ packed_indices) {
    const i64 slot = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (slot < n_slots)
        pack_row(references, n_markers, slot * stride % n_references, slot < n_references, slot,
                 packed_values, packed_indices);
}

// One block per list. The cells from row_starts[list] are packed from slot_starts[list], and padded to a
// multiple of PASS_SIZE.
extern "C" __global__ void pack_lists(const float* __restrict__ cells, int n_markers,
                                      const i64* __restrict__ row_starts, const i64* __restrict__ slot_starts,
                                      float* __restrict__ packed_values, int* __restrict__ packed_indices) {
    const int list = blockIdx.x;
    for (i64 slot = slot_starts[list] + threadIdx.x; slot < slot_starts[list + 1]; slot += blockDim.x) {
        const i64 row = row_starts[list] + (slot - slot_starts[list]);
        pack_row(cells, n_markers, row, row < row_starts[list + 1], slot, packed_values, packed_indices);
    }
}

// Replaces the root of `heap` with `key`, and sifts it down.
DEVICE void replace_root(u64* heap, int heap_size, u64 key) {
    int parent = 0;
    for (int child = 1; child < heap_size; parent = child, child = 2 * child + 1) {
        u64 child_key = heap[child * TILE_SIZE];
        if (child + 1 < heap_size && heap[(child + 1) * TILE_SIZE] > child_key)
            child_key = heap[++child * TILE_SIZE];
        if (child_key <= key) break;
        heap[parent * TILE_SIZE] = child_key;
    }
    heap[parent * TILE_SIZE] = key;
}

// Pushes the candidates in one query's column of `scores` ([PASS_SIZE][SCORE_PITCH]) onto its `heap`.
DEVICE void push_candidates(u64* heap, int k, const float* scores, const int* indices, int excluded_index) {
    const float max_distance = get_key_distance(heap[0]);
    u32 candidate_mask = 0;
#pragma unroll
    for (int candidate = 0; candidate < PASS_SIZE; ++candidate)
        if (scores[candidate * SCORE_PITCH] <= max_distance) candidate_mask |= 1u << candidate;
    for (; candidate_mask; candidate_mask &= candidate_mask - 1) {
        const int candidate = __ffs(candidate_mask) - 1, index = indices[candidate];
        const u64 key = u64(__float_as_int(scores[candidate * SCORE_PITCH])) << 32 | u32(index);
        if (index >= 0 && index != excluded_index && key < heap[0]) replace_root(heap, k, key);
    }
}

// A tile of queries and their heaps, in shared memory.
struct TileSearch {
    const int n_markers, k;
    u64* heaps;
    float *tile, *pass_scores;
    int* pass_indices;
    int* excluded_indices;  // per query, a reference that must not be its neighbour, or -1
    bool has_missing = false;

    // Stages row get_row(slot) of `queries` for each of `n_valid` slots, and clears the heaps.
    template <class GetRow>
    DEVICE TileSearch(const float* __restrict__ queries, int n_markers, int k, int n_valid, bool exclude_self,
                      GetRow get_row)
        : n_markers(n_markers), k(k) {
        heaps = reinterpret_cast<u64*>(shared_memory);
        tile = reinterpret_cast<float*>(heaps + k * TILE_SIZE);
        pass_scores = tile + n_markers * TILE_PITCH;
        pass_indices = reinterpret_cast<int*>(pass_scores + PASS_SIZE * SCORE_PITCH);
        excluded_indices = pass_indices + PASS_SIZE;
        for (int index = get_lane_index(); index < k * TILE_SIZE; index += WARP_SIZE)
            heaps[index] = EMPTY_KEY;
        for (int slot = get_lane_index(); slot < n_valid; slot += WARP_SIZE)
            excluded_indices[slot] = exclude_self ? get_row(slot) : -1;
        stage_tile(
            tile, queries, n_markers, [=](int slot) { return get_row(min(slot, n_valid - 1)) * n_markers; },
            [&](float value, int, int) { return has_missing |= value != value, value; });
        has_missing = __ballot_sync(ALL_LANES, has_missing);
    }

    // Pushes the packed references [start, stop) onto the heaps of the queries [query_start, query_stop).
    DEVICE void scan_references(const float* __restrict__ packed_values,
                                const int* __restrict__ packed_indices, i64 start, i64 stop, int query_start,
                                int query_stop) const {
        for (; start < stop; start += PASS_SIZE) {
            const int reference_index = packed_indices[start + get_lane_index()];
            const float* groups = packed_values + start * n_markers;
            float scores[QUAD_ROWS][8] = {};
            if (has_missing)
                add_markers<SUM_SQUARES_SKIP_NAN>(scores, tile, groups, n_markers * GROUP_SIZE, n_markers);
            else
                add_markers<SUM_SQUARES>(scores, tile, groups, n_markers * GROUP_SIZE, n_markers);
            pass_indices[get_lane_index()] = reference_index;
#pragma unroll
            for (int row = 0; row < QUAD_ROWS; row += VECTOR_WIDTH) {
#pragma unroll
                for (int column = 0; column < 8; ++column) {
                    float* target =
                        pass_scores + get_reference_index(column) * SCORE_PITCH + get_tile_slot(0);
                    if constexpr (VECTOR_WIDTH == 4)
                        *reinterpret_cast<float4*>(target) = make_float4(
                            scores[row][column], scores[row + 1][column], scores[row + 2][column],
                            scores[row + 3][column]);
                    else target[0] = scores[0][column], target[1] = scores[1][column];
                }
                __syncwarp();
                if (const int slot = 8 * row + get_lane_index(); query_start <= slot && slot < query_stop)
                    push_candidates(heaps + slot, k, pass_scores + get_lane_index(), pass_indices,
                                    excluded_indices[slot]);
                __syncwarp();
            }
        }
    }

    // Sorts the first `n_valid` heaps in place, nearest first.
    DEVICE void sort_heaps(int n_valid) const {
        for (int slot = get_lane_index(); slot < n_valid; slot += WARP_SIZE) {
            u64* heap = heaps + slot;
            for (int heap_size = k - 1; heap_size > 0; --heap_size) {
                const u64 max_key = heap[0];
                replace_root(heap, heap_size, heap[heap_size * TILE_SIZE]);
                heap[heap_size * TILE_SIZE] = max_key;
            }
        }
        __syncwarp();
    }

    // `index` is slot * k + rank, as in global memory.
    DEVICE u64& get_key(int index) const { return heaps[index % k * TILE_SIZE + index / k]; }
};

// With `exclude_self`, the queries are the references, and none is its own neighbour.
extern "C" __global__ void __launch_bounds__(WARP_SIZE, 1)
find_neighbors(const float* __restrict__ queries, i64 n_queries, int n_markers,
               const float* __restrict__ packed_values, const int* __restrict__ packed_indices, i64 n_slots,
               int k, int exclude_self, int* __restrict__ indices, float* __restrict__ distances) {
    const i64 start = i64(blockIdx.x) * TILE_SIZE;
    const int n_valid = min(i64(TILE_SIZE), n_queries - start);
    const TileSearch search(queries, n_markers, k, n_valid, exclude_self,
                            [=](int slot) { return start + slot; });
    search.scan_references(packed_values, packed_indices, 0, n_slots, 0, n_valid);
    search.sort_heaps(n_valid);
    for (int index = get_lane_index(); index < n_valid * k; index += WARP_SIZE) {
        indices[start * k + index] = get_key_index(search.get_key(index));
        distances[start * k + index] = get_key_distance(search.get_key(index));
    }
}

// Searches the list probes[probe][query] for each query. `probe_order` contains flat indices into `probes`,
// sorted by probe and then by list, so that the queries of a block need few lists. `saved_heaps` stores the
// heaps between launches. The last launch writes `indices`, padded with -1 if there are fewer than k.
extern "C" __global__ void __launch_bounds__(WARP_SIZE, 1)
search_lists(const float* __restrict__ cells, int n_markers, const float* __restrict__ packed_values,
             const int* __restrict__ packed_indices, const i64* __restrict__ slot_starts,
             const i64* __restrict__ query_rows, i64 n_queries, const int* __restrict__ probes, int n_probes,
             const i64* __restrict__ probe_order, int queries_per_block, int k, u64* __restrict__ saved_heaps,
             int* __restrict__ indices, int probe) {
    const i64 start = i64(blockIdx.x) * queries_per_block;
    const int n_valid = min(i64(queries_per_block), n_queries - start);
    probe_order += probe * n_queries + start;
    const auto get_query = [=](int slot) { return probe_order[slot] - probe * n_queries; };
    const TileSearch search(cells, n_markers, k, n_valid, true,
                            [=](int slot) { return query_rows[get_query(slot)]; });
    if (probe > 0)
        for (int index = get_lane_index(); index < n_valid * k; index += WARP_SIZE)
            search.get_key(index) = saved_heaps[get_query(index / k) * k + index % k];
    __syncwarp();
    for (int query_start = 0, query_stop = 0; query_start < n_valid; query_start = query_stop) {
        const int list = probes[probe_order[query_start]];
        for (int slot = get_lane_index(); slot < get_lane_index() + n_valid; slot += WARP_SIZE)
            query_stop +=
                __popc(__ballot_sync(ALL_LANES, slot < n_valid && probes[probe_order[slot]] == list));
        search.scan_references(packed_values, packed_indices, slot_starts[list], slot_starts[list + 1],
                               query_start, query_stop);
    }
    if (probe == n_probes - 1) search.sort_heaps(n_valid);
    for (int index = get_lane_index(); index < n_valid * k; index += WARP_SIZE) {
        const u64 key = search.get_key(index);
        const i64 output_index = get_query(index / k) * k + index % k;
        if (probe < n_probes - 1) saved_heaps[output_index] = key;
        else indices[output_index] = key == EMPTY_KEY ? -1 : get_key_index(key);
    }
}

DEVICE int count_label(const u64* heap, int k, int label) {
    int count = 0;
    for (int rank = 0; rank < k; ++rank) count += int(heap[rank * TILE_SIZE] >> 32) == label;
    return count;
}

extern "C" __global__ void __launch_bounds__(WARP_SIZE, 1)
count_neighbor_votes(const float* __restrict__ queries, i64 n_queries, int n_markers,
                     const float* __restrict__ packed_values, const int* __restrict__ packed_indices,
                     i64 n_slots, int k, const int* __restrict__ labels, int n_columns,
                     int* __restrict__ majority_labels, int* __restrict__ vote_counts,
                     int* __restrict__ agreement_counts, float* __restrict__ min_distances,
                     float* __restrict__ max_distances) {
    const i64 start = i64(blockIdx.x) * TILE_SIZE;
    const int n_valid = min(i64(TILE_SIZE), n_queries - start);
    const TileSearch search(queries, n_markers, k, n_valid, false, [=](int slot) { return start + slot; });
    search.scan_references(packed_values, packed_indices, 0, n_slots, 0, n_valid);
    for (int slot = get_lane_index(); slot < n_valid; slot += WARP_SIZE) {
        u64* heap = search.heaps + slot;
        const i64 query = start + slot;
        u64 min_key = heap[0];
        for (int rank = 1; rank < k; ++rank) min_key = min(min_key, heap[rank * TILE_SIZE]);
        min_distances[query] = get_key_distance(min_key);
        max_distances[query] = get_key_distance(heap[0]);

        int consensus_label = 0;
        for (int column = 0; column < n_columns; ++column) {
            // The distances are no longer needed, so each neighbour's label overwrites its distance.
            for (int rank = 0; rank < k; ++rank) {
                const int index = get_key_index(heap[rank * TILE_SIZE]);
                heap[rank * TILE_SIZE] = u64(labels[i64(index) * n_columns + column]) << 32 | u32(index);
            }
            int majority_label = 0, max_count = 0;
            for (int rank = 0; rank < k && 2 * max_count <= k; ++rank) {
                const int label = heap[rank * TILE_SIZE] >> 32, count = count_label(heap, k, label);
                if (count > max_count || (count == max_count && label < majority_label))
                    majority_label = label, max_count = count;
            }
            if (column == 0) consensus_label = majority_label;
            majority_labels[query * n_columns + column] = majority_label;
            vote_counts[query * n_columns + column] = max_count;
            agreement_counts[query * n_columns + column] = count_label(heap, k, consensus_label);
        }
    }
}
