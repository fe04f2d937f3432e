// The labeller's arithmetic for one cell per thread. Requires elementary.cuh.
//
// HIDDEN_UNITS is the padded number of hidden units, which stay in registers. Each warp stages its 32 cells
// in shared memory and never waits for another warp. All lanes read the same 16 bytes of weights at once:
// from shared memory if SHARED_WEIGHTS is 1, and otherwise through the cache.

constexpr int OUTPUT_GROUP_SIZE = 4, PROTOTYPE_GROUP_SIZE = 16, LOAD_BATCH_SIZE = 8, UNIT_BATCH_SIZE = 16;

struct Network {
    int marker_count, hidden_count, output_group_count, prototype_group_count;
    // A layer is a sequence of groups, in the layout of pack_layer.
    const float *hidden_layer, *prototype_layer, *origin, *zero_values, *head_layers;
    float* warp_cells;  // (32, row_pitch)
    int row_pitch;     // odd, so that the lanes' rows start in different banks
};

// Splits the `weights` that _pack_weights concatenates on the host. Every thread of the block must call this.
DEVICE Network load_network(const float* __restrict__ weights, int marker_count, int hidden_count,
                            int head_count, int output_group_count, int prototype_group_count) {
    const int padded_marker_count = (marker_count + 3) / 4 * 4;
    const int prototype_offset = (1 + marker_count) * HIDDEN_UNITS;
    const int origin_offset =
        prototype_offset + prototype_group_count * (1 + marker_count) * PROTOTYPE_GROUP_SIZE;
    const int head_offset = origin_offset + 2 * padded_marker_count;
    float* free_memory = reinterpret_cast<float*>(shared_memory);
    const float* source = weights;
    if (SHARED_WEIGHTS) {
        const int weight_count =
            head_offset + head_count * output_group_count * (1 + HIDDEN_UNITS) * OUTPUT_GROUP_SIZE;
        for (int index = threadIdx.x; index < weight_count / 4; index += blockDim.x)
            shared_memory[index] = load_float4(weights + 4 * index);
        __syncthreads();
        source = free_memory, free_memory += weight_count;
    }
    const int row_pitch = marker_count | 1;
    return {marker_count,
            hidden_count,
            output_group_count,
            prototype_group_count,
            source,
            source + prototype_offset,
            source + origin_offset,
            source + origin_offset + padded_marker_count,
            source + head_offset,
            free_memory + get_warp_index() * WARP_SIZE * row_pitch,
            row_pitch};
}

// Returns this warp's first cell index. Adjacent tiles of 32 cells go to different blocks, so that a final,
// partial iteration is distributed evenly over the multiprocessors.
DEVICE int get_first_cell_index() { return (get_warp_index() * gridDim.x + blockIdx.x) * WARP_SIZE; }

// Copies the markers of up to 32 cells to shared memory in coalesced loads, and returns this lane's row.
DEVICE float* stage_cells(const Network& network, const float* __restrict__ values, int cell_count,
                          int column_count) {
    const int marker_count = network.marker_count;
    const int cell_step = WARP_SIZE / marker_count, marker_step = WARP_SIZE % marker_count;
    int cell = get_lane_index() / marker_count, marker = get_lane_index() % marker_count;
    __syncwarp();  // all lanes are done with the previous cells
    while (cell < WARP_SIZE) {
        float loaded_values[LOAD_BATCH_SIZE];  // several loads are in flight before the first store
        int target_indices[LOAD_BATCH_SIZE];
#pragma unroll
        for (int index = 0; index < LOAD_BATCH_SIZE; ++index) {
            loaded_values[index] = cell < cell_count ? values[cell * column_count + marker] : 0.0f;
            target_indices[index] = cell < WARP_SIZE ? cell * network.row_pitch + marker : -1;
            cell += cell_step, marker += marker_step;
            if (marker >= marker_count) ++cell, marker -= marker_count;
        }
#pragma unroll
        for (int index = 0; index < LOAD_BATCH_SIZE; ++index)
            if (target_indices[index] >= 0) network.warp_cells[target_indices[index]] = loaded_values[index];
    }
    __syncwarp();
    return network.warp_cells + get_lane_index() * network.row_pitch;
}

struct Standardization {
    const float* table;    // (samples, markers, 4): offset, factor, lower and upper
    float replaced_value;  // the value that zero_values replace: 0, or NaN for none
    bool is_logarithmic;
    float squared_radius;
};

struct InputSummary {
    int missing_count;
    float squared_norm;
};

// Replaces a cell's values with the network's inputs.
DEVICE InputSummary standardize_cell(const Network& network, const Standardization& standardization,
                                     int sample_id, float* inputs) {
    const float* sample_parameters = standardization.table + i64(sample_id) * network.marker_count * 4;
    int missing_count = 0;
    float squared_norm = 0.0f;
#pragma unroll 4
    for (int marker = 0; marker < network.marker_count; ++marker) {
        const float4 parameters = load_float4(sample_parameters + 4 * marker);
        const float value = inputs[marker];
        const float offset = parameters.x, factor = parameters.y, lower = parameters.z, upper = parameters.w;
        float result = (value - offset) * factor;
        result = result < lower ? lower : result;
        result = upper < result ? upper : result;
        const float replacement = factor == factor ? network.zero_values[marker] : factor;
        inputs[marker] = value == standardization.replaced_value ? replacement : result;
    }
#pragma unroll 4
    for (int marker = 0; marker < network.marker_count; ++marker) {
        float value = inputs[marker];
        if (standardization.is_logarithmic) inputs[marker] = value = compute_log10_1p(value);
        missing_count += value != value;
        squared_norm = fmaf(value, value, squared_norm);
    }
    const float squared_radius = standardization.squared_radius;
    const float scale = squared_radius != 0.0f ? 1.0f / sqrtf(squared_norm + squared_radius) : 1.0f;
    squared_norm = 0.0f;
#pragma unroll 4
    for (int marker = 0; marker < network.marker_count; ++marker) {
        const float value = inputs[marker] = inputs[marker] * scale - network.origin[marker];
        squared_norm = fmaf(value, value, squared_norm);
    }
    return {missing_count, squared_norm};
}

template <int ROWS>
DEVICE void load_biases(const float* group, float (&sums)[ROWS]) {
#pragma unroll
    for (int row = 0; row < ROWS; row += 4) {
        const float4 bias = load_float4(group + row);
        sums[row] = bias.x, sums[row + 1] = bias.y, sums[row + 2] = bias.z, sums[row + 3] = bias.w;
    }
}

template <int ROWS>
DEVICE void add_input(const float* group, int index, float input, float (&sums)[ROWS]) {
#pragma unroll
    for (int row = 0; row < ROWS; row += 4) {
        const float4 weight = load_float4(group + (1 + index) * ROWS + row);
        sums[row] = fmaf(input, weight.x, sums[row]);
        sums[row + 1] = fmaf(input, weight.y, sums[row + 1]);
        sums[row + 2] = fmaf(input, weight.z, sums[row + 2]);
        sums[row + 3] = fmaf(input, weight.w, sums[row + 3]);
    }
}

// Returns whether the cell is outside every prototype, or false unless `is_enabled`. Every lane must call
// this. The warp stops once each enabled lane has found a prototype.
DEVICE bool check_novelty(const Network& network, const float* inputs, float squared_norm, bool is_enabled) {
    bool is_novel = is_enabled;
    for (int group = 0; group < network.prototype_group_count && __ballot_sync(ALL_LANES, is_novel);
         ++group) {
        const float* weights =
            network.prototype_layer + group * (1 + network.marker_count) * PROTOTYPE_GROUP_SIZE;
        float scores[PROTOTYPE_GROUP_SIZE];
        load_biases(weights, scores);
#pragma unroll 4
        for (int marker = 0; marker < network.marker_count; ++marker)
            add_input(weights, marker, inputs[marker], scores);
#pragma unroll
        for (int row = 0; row < PROTOTYPE_GROUP_SIZE; ++row) is_novel &= !(scores[row] <= -squared_norm);
    }
    return is_novel;
}

DEVICE void compute_hidden_layer(const Network& network, const float* inputs, float (&hidden)[HIDDEN_UNITS]) {
    load_biases(network.hidden_layer, hidden);
#pragma unroll 1
    for (int marker = 0; marker < network.marker_count; ++marker)
        add_input(network.hidden_layer, marker, inputs[marker], hidden);
#pragma unroll
    for (int unit = 0; unit < HIDDEN_UNITS; ++unit) hidden[unit] = 0.0f < hidden[unit] ? hidden[unit] : 0.0f;
}

struct HeadResult {
    int top_output;
    float probability;  // of the output `consensus`, or of `top_output` for head 0
};

// The compiler eliminates the softmax if the caller ignores the probability.
DEVICE HeadResult evaluate_head(const Network& network, const float (&hidden)[HIDDEN_UNITS], int head,
                                int consensus) {
    constexpr int GROUP_STRIDE = (1 + HIDDEN_UNITS) * OUTPUT_GROUP_SIZE;
    const float* weights = network.head_layers + i64(head) * network.output_group_count * GROUP_STRIDE;
    int top_output = 0;
    float max_logit = -infinity(), exp_sum = 0.0f, consensus_logit = 0.0f;
#pragma unroll 1
    for (int group = 0; group < network.output_group_count; ++group, weights += GROUP_STRIDE) {
        float logits[OUTPUT_GROUP_SIZE];
        load_biases(weights, logits);
#pragma unroll
        for (int start = 0; start < HIDDEN_UNITS; start += UNIT_BATCH_SIZE) {
            // Without this branch, ptxas starts so many global loads at once that registers spill.
            if (!SHARED_WEIGHTS && start >= network.hidden_count) continue;
#pragma unroll
            for (int unit = start; unit < start + UNIT_BATCH_SIZE; ++unit)
                add_input(weights, unit, hidden[unit], logits);
        }
#pragma unroll
        for (int row = 0; row < OUTPUT_GROUP_SIZE; ++row) {
            const int output = group * OUTPUT_GROUP_SIZE + row;
            const float logit = logits[row], exp_value = compute_exp(-fabsf(logit - max_logit));
            exp_sum = max_logit < logit ? fmaf(exp_sum, exp_value, 1.0f) : exp_sum + exp_value;
            if (output == consensus) consensus_logit = logit;
            if (max_logit < logit) max_logit = logit, top_output = output;
        }
    }
    return {top_output, (head == 0 ? 1.0f : compute_exp(consensus_logit - max_logit)) / exp_sum};
}
