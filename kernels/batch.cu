// One batch SOM update from the sums of codes.cu, with one block per node of each map and one thread per
// marker. Requires common.cuh.

// A node without hits is reinitialized if `reinit_sign` is nonzero; see find_donor_node.
struct UpdateRates {
    double alpha, radius, reinit_sign;
};

// Returns the node with the lowest grid distance among those with a nonzero count, or -1 if there is none.
// Ties go to the highest count if `count_sign` is 1, and to the lowest if it is -1.
DEVICE int find_donor_node(const int* __restrict__ grid_distances, const i64* __restrict__ counts,
                           int map_size, i64 count_sign) {
    int donor = -1;
    i64 min_rank = 0;
    for (int node = 0; node < map_size; ++node) {
        const i64 rank = (i64(grid_distances[node]) << 32) - count_sign * counts[node];
        if (counts[node] && (donor < 0 || rank < min_rank)) donor = node, min_rank = rank;
    }
    return donor;
}

extern "C" __global__ void __launch_bounds__(256)
update_codes(float* __restrict__ codes, const int* __restrict__ map_sizes, int n_nodes, int n_markers,
             const i64* __restrict__ sums, const i64* __restrict__ counts, const float* __restrict__ center,
             const float* __restrict__ scale, const double* __restrict__ map_rates,
             const int* __restrict__ node_distances, i64* __restrict__ hit_counts) {
    const i64 row = blockIdx.x, map = blockIdx.x / n_nodes;
    const int node = blockIdx.x % n_nodes, marker = threadIdx.x, map_size = map_sizes[map];
    if (node >= map_size) return;
    const UpdateRates rates = reinterpret_cast<const UpdateRates*>(map_rates)[map];
    const double integer_radius = floor(rates.radius), ring_weight = rates.radius - integer_radius;
    const int* grid_distances = node_distances + row * n_nodes;
    sums += map * n_nodes * n_markers, counts += map * n_nodes;

    // List the neighbouring nodes first, in any order, so that the loads of their sums overlap.
    int& n_neighbors = *reinterpret_cast<int*>(shared_memory);
    int* neighbor_entries = &n_neighbors + 1;  // 2 * node, plus 1 in the ring outside the radius
    if (threadIdx.x == 0) n_neighbors = 0;
    __syncthreads();
    for (int candidate = threadIdx.x; candidate < map_size; candidate += blockDim.x) {
        const int distance = grid_distances[candidate];
        if (distance <= integer_radius + 1)
            neighbor_entries[atomicAdd(&n_neighbors, 1)] = 2 * candidate + (distance > integer_radius);
    }
    __syncthreads();
    if (marker >= n_markers) return;

    float& code = codes[row * n_markers + marker];
    const double origin = center[marker], inverse_scale = 1.0 / scale[marker];
    if (counts[node]) {  // a block writes or reads `hit_counts`, never both, so no barrier is needed
        if (marker == 0) hit_counts[row] += counts[node];
    } else if (rates.reinit_sign != 0 && hit_counts[row] == 0) {
        const int donor = find_donor_node(grid_distances, counts, map_size, i64(rates.reinit_sign));
        if (donor >= 0)
            code = double(sums[donor * n_markers + marker]) / double(counts[donor]) * inverse_scale + origin;
        return;
    }

    i64 sum = 0, count = 0, ring_sum = 0, ring_count = 0;
#pragma unroll 8
    for (int index = 0; index < n_neighbors; ++index) {
        const int neighbor = neighbor_entries[index] >> 1;
        const i64 node_sum = sums[neighbor * n_markers + marker], node_count = counts[neighbor];
        if (neighbor_entries[index] & 1) ring_sum += node_sum, ring_count += node_count;
        else sum += node_sum, count += node_count;
    }
    const double weight = double(count) + ring_weight * double(ring_count);
    if (weight == 0) return;
    const double residual_sum =
        (double(sum) + ring_weight * double(ring_sum)) * inverse_scale - weight * (code - origin);
    code = code + residual_sum * (rates.alpha / (1 - rates.alpha + rates.alpha * weight));
}
