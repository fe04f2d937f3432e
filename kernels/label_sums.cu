// The integer sums of backends/labeler.py over a labelled batch, one thread per cell. Requires labels.cuh.
//
// Lanes that add to the same total are reduced beforehand, so that a frequent type costs one atomic operation
// per warp, not one per cell. Integer sums do not depend on the order of additions.

constexpr int NO_INDEX = -1, PACKED_COUNT_SHIFT = 44;
constexpr float CONFIDENCE_UNITS = 0x1p24f, MAX_VALUE_UNITS = 0x1p30f;

DEVICE int get_first_lane(u32 lane_mask) { return __ffs(lane_mask) - 1; }

// Adds 1 to counts[index], unless that is NO_INDEX. Every lane must call this.
DEVICE void add_count(u32* counts, i64 index) {
    const u32 peer_mask = __match_any_sync(ALL_LANES, index);
    if (index != NO_INDEX && get_lane_index() == get_first_lane(peer_mask))
        atomicAdd(counts + index, u32(__popc(peer_mask)));
}

// Like add_count, for a packed total: a count in the high bits, and a sum of confidence units below it.
DEVICE void add_packed_total(u64* packed_totals, i64 index, u32 units) {
    const u32 peer_mask = __match_any_sync(ALL_LANES, index);
    u32 peer_units = 0;
    for (int lane = 0; lane < WARP_SIZE; ++lane)
        peer_units += (peer_mask >> lane & 1) * __shfl_sync(ALL_LANES, units, lane);
    if (index != NO_INDEX && get_lane_index() == get_first_lane(peer_mask))
        atomicAdd(packed_totals + index, u64(__popc(peer_mask)) << PACKED_COUNT_SHIFT | peer_units);
}

// Adds each lane's row of `values` to row `index` of the sums. Here lanes are columns, so that loads and
// atomic operations coalesce. A classified cell has every marker, so only extra columns can be missing.
DEVICE void add_values(const float* values, const float* scales, int column_count, int marker_count,
                       i64 index, u64* value_sums, u32* missing_counts) {
    for (u32 remaining_mask = __ballot_sync(ALL_LANES, index != NO_INDEX); remaining_mask;) {
        const i64 row = __shfl_sync(ALL_LANES, index, get_first_lane(remaining_mask));
        const u32 peer_mask = __ballot_sync(ALL_LANES, index == row);
        remaining_mask &= ~peer_mask;
        for (int column = get_lane_index(); column < column_count; column += WARP_SIZE) {
            i64 sum = 0;
            u32 missing_count = 0;
            for (u32 cell_mask = peer_mask; cell_mask; cell_mask &= cell_mask - 1) {
                const float value = values[get_first_lane(cell_mask) * column_count + column];
                const float scaled_value = value * scales[column];
                if (scaled_value == scaled_value)
                    sum += __float2int_rn(min(fmaxf(scaled_value, -MAX_VALUE_UNITS), MAX_VALUE_UNITS));
                missing_count += value != value;
            }
            atomicAdd(value_sums + row * column_count + column, u64(sum));
            if (missing_count)
                atomicAdd(missing_counts + row * (column_count - marker_count) + column - marker_count,
                          missing_count);
        }
    }
}

// The sums start at zero. `tile_indices` and `value_scales` may be null.
extern "C" __global__ void sum_cells(int marker_count, int head_count, int unknown_code,
                                     const float* __restrict__ values, int cell_count, int column_count,
                                     const int* __restrict__ sample_indices,
                                     const int* __restrict__ tile_indices,
                                     const float* __restrict__ value_scales, const u8* __restrict__ types,
                                     const float* __restrict__ confidences, const u8* __restrict__ flags,
                                     u64* consensus_totals, u32* method_counts, u32* disputed_counts,
                                     u32* novel_counts, u32* agreement_counts, u64* value_sums,
                                     u32* missing_counts, u64* tile_totals) {
    const int start = blockIdx.x * blockDim.x + get_warp_index() * WARP_SIZE, type_count = unknown_code + 1;
    if (start >= cell_count) return;
    const int cell = min(start + get_lane_index(), cell_count - 1), flag = flags[cell];
    const bool is_summed = start + get_lane_index() < cell_count && flag != EXCLUDED && flag != NO_VALUES &&
                           flag != MISSING_MARKERS;
    const i64 sample = sample_indices[cell];
    const int consensus = load_type(types, unknown_code, cell);

    int agreement_mask = 0;
    bool is_disputed = head_count > 2;
    for (int method = 0; method < head_count - 1; ++method) {
        const int code = load_type(types, unknown_code, (1 + method) * cell_count + cell);
        add_count(method_counts,
                  is_summed ? (sample * (head_count - 1) + method) * type_count + code : NO_INDEX);
        agreement_mask |= (code == consensus) << method;
        is_disputed &= code != unknown_code;
        for (int other_method = 0; other_method < method; ++other_method)
            is_disputed &= code != load_type(types, unknown_code, (1 + other_method) * cell_count + cell);
    }
    add_count(disputed_counts, is_summed && is_disputed ? sample : NO_INDEX);
    add_count(novel_counts, is_summed && flag == UNLIKE_TEMPLATE ? sample : NO_INDEX);
    add_count(agreement_counts, is_summed && consensus != unknown_code ? agreement_mask : NO_INDEX);

    const u32 units = __float2int_rn(confidences[cell] * CONFIDENCE_UNITS);
    const i64 row = is_summed ? sample * type_count + consensus : NO_INDEX;
    add_packed_total(consensus_totals, row, units);
    if (tile_indices)
        add_packed_total(tile_totals,
                         is_summed && tile_indices[cell] != SKIPPED ? tile_indices[cell] : NO_INDEX, units);
    if (value_scales)
        add_values(values + i64(start) * column_count, value_scales, column_count, marker_count, row,
                   value_sums, missing_counts);
}
