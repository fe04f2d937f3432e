// Shared-neighbour counts for PhenoGraph's Jaccard weights. Requires common.cuh.
//
// Each warp processes one cell. It sorts the cell's neighbour list in shared memory, reads each neighbour's
// list in coalesced loads, and looks up the entries by binary search.

DEVICE bool contains_value(const int* sorted_values, int k, int value) {
    int start = 0;
    for (int length = k; length > 1; length -= length / 2)
        if (sorted_values[start + length / 2] <= value) start += length / 2;
    return sorted_values[start] == value;
}

extern "C" __global__ void count_shared_neighbors(const int* __restrict__ graph, i64 n_cells, int k,
                                                  int* __restrict__ shared_counts,
                                                  bool* __restrict__ is_mutual) {
    const i64 cell = i64(blockIdx.x) * (blockDim.x / WARP_SIZE) + get_warp_index();
    if (cell >= n_cells) return;
    const int* neighbors = graph + cell * k;
    int* sorted_neighbors = reinterpret_cast<int*>(shared_memory) + get_warp_index() * k;
    for (int rank = get_lane_index(); rank < k; rank += WARP_SIZE) {
        const int neighbor = neighbors[rank];
        int sorted_index = 0;
        for (int index = 0; index < k; ++index)
            sorted_index += neighbors[index] < neighbor || (neighbors[index] == neighbor && index < rank);
        sorted_neighbors[sorted_index] = neighbor;
    }
    __syncwarp();

    for (int start = 0; start < k; start += WARP_SIZE) {
        const int n_ranks = min(WARP_SIZE, k - start);
        int lane_shared_count = 0;  // each lane keeps one neighbour's result, so that the stores coalesce
        bool is_lane_mutual = false;
        for (int rank = 0; rank < n_ranks; ++rank) {
            const int* second_neighbors = graph + i64(neighbors[start + rank]) * k;
            int shared_count = 0;
            u32 mutual_mask = 0;
            for (int offset = 0; offset < k; offset += WARP_SIZE) {
                const int candidate =
                    offset + get_lane_index() < k ? second_neighbors[offset + get_lane_index()] : -1;
                shared_count +=
                    __popc(__ballot_sync(ALL_LANES, contains_value(sorted_neighbors, k, candidate)));
                mutual_mask |= __ballot_sync(ALL_LANES, candidate == cell);
            }
            if (rank == get_lane_index()) lane_shared_count = shared_count, is_lane_mutual = mutual_mask;
        }
        if (get_lane_index() < n_ranks) {
            shared_counts[cell * k + start + get_lane_index()] = lane_shared_count;
            is_mutual[cell * k + start + get_lane_index()] = is_lane_mutual;
        }
    }
}
