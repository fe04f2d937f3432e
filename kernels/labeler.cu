// Labels for a batch, and consensus types alone for any number of cells, as backends/labeler.py defines
// them. Requires labels.cuh and network.cuh. Each warp processes 32 cells per step of a grid-stride loop.

constexpr int PREDICTED_UNKNOWN = -1, PREDICTED_MISSING_MARKERS = -2;
constexpr float LOW_CONFIDENCE_THRESHOLD = 0.5f, PROBABILITY_UNITS = 0x1p15f;

DEVICE float sanitize_probability(float value) { return 0.0f < value && value <= 1.0f ? value : 0.0f; }

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
label_cells(const float* __restrict__ weights, int marker_count, int hidden_count, int output_group_count,
            int prototype_group_count, const float* __restrict__ standardization_table, float replaced_value,
            int is_logarithmic, float squared_radius, const int* __restrict__ type_codes, int unknown_code,
            int has_safeguards, int head_count, const float* __restrict__ centers,
            const float* __restrict__ distance_weights, const float* __restrict__ values, int cell_count,
            int column_count, const int* __restrict__ sample_ids, const int* __restrict__ sample_indices,
            u8* __restrict__ types, float* __restrict__ confidences, u16* __restrict__ probability_units,
            u8* __restrict__ flags) {
    const Network network = load_network(weights, marker_count, hidden_count, head_count, output_group_count,
                                         prototype_group_count);
    const Standardization standardization = {standardization_table, replaced_value, is_logarithmic != 0,
                                             squared_radius};
    for (int start = get_first_cell_index(); start < cell_count; start += gridDim.x * blockDim.x) {
        const int cell = start + get_lane_index();
        const int sample = cell < cell_count ? sample_indices[cell] : SKIPPED;
        float* inputs = stage_cells(network, values + i64(start) * column_count,
                                    min(WARP_SIZE, cell_count - start), column_count);
        const InputSummary summary =
            standardize_cell(network, standardization, sample == SKIPPED ? 0 : sample_ids[sample], inputs);
        const bool is_classified = sample != SKIPPED && !summary.missing_count;
        const bool is_novel =
            check_novelty(network, inputs, summary.squared_norm, is_classified && has_safeguards);
        if (!is_classified) {
            if (cell < cell_count) {
#pragma unroll 1
                for (int head = 0; head < head_count; ++head)
                    store_type(types, unknown_code, head * cell_count + cell,
                               unknown_code + (sample == SKIPPED));
                confidences[cell] = 0.0f, probability_units[cell] = 0;
                flags[cell] = sample == SKIPPED                       ? EXCLUDED
                              : summary.missing_count == marker_count ? NO_VALUES
                                                                      : MISSING_MARKERS;
            }
            continue;
        }

        float hidden[HIDDEN_UNITS], probability = 0.0f, agreement_sum = 0.0f;
        int consensus = 0;
        compute_hidden_layer(network, inputs, hidden);
#pragma unroll 1
        for (int head = 0; head < head_count; ++head) {
            const HeadResult result = evaluate_head(network, hidden, head, consensus);
            if (head == 0)
                consensus = result.top_output, probability = result.probability;
            else
                agreement_sum += result.probability;
            const int code = head == 0 && is_novel ? unknown_code : type_codes[result.top_output];
            store_type(types, unknown_code, head * cell_count + cell, code);
        }

        float confidence = probability;
        if (has_safeguards) {
            float squared_distance = 0.0f;
#pragma unroll 4
            for (int marker = 0; marker < marker_count; ++marker)
                squared_distance = add_marker<SUM_SQUARES>(squared_distance, inputs[marker],
                                                           centers[consensus * marker_count + marker]);
            const float agreement = agreement_sum / float(head_count - 1);
            confidence =
                sqrtf(probability * agreement) / fmaf(distance_weights[consensus], squared_distance, 1.0f);
        }
        const bool is_unnamed = type_codes[consensus] == unknown_code;
        confidence = is_novel || is_unnamed ? 0.0f : sanitize_probability(confidence);
        confidences[cell] = confidence;
        probability_units[cell] = __float2int_rn(sanitize_probability(probability) * PROBABILITY_UNITS);
        flags[cell] = is_novel                                ? UNLIKE_TEMPLATE
                      : is_unnamed                            ? UNNAMED
                      : confidence < LOW_CONFIDENCE_THRESHOLD ? LOW_CONFIDENCE
                                                              : NO_FLAG;
    }
}

// `sample_ids` has an entry per cell, or is null for sample 0.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
predict_cells(const float* __restrict__ weights, int marker_count, int hidden_count, int output_group_count,
              int prototype_group_count, const float* __restrict__ standardization_table,
              float replaced_value, int is_logarithmic, float squared_radius,
              const int* __restrict__ type_codes, int unknown_code, int has_safeguards, int sample_count,
              const float* __restrict__ values, i64 cell_count, int column_count,
              const int* __restrict__ sample_ids, int* __restrict__ predicted_codes) {
    const Network network =
        load_network(weights, marker_count, hidden_count, 1, output_group_count, prototype_group_count);
    const Standardization standardization = {standardization_table, replaced_value, is_logarithmic != 0,
                                             squared_radius};
    for (i64 start = get_first_cell_index(); start < cell_count; start += gridDim.x * blockDim.x) {
        const i64 cell = start + get_lane_index();
        const int sample_id = cell >= cell_count ? SKIPPED : sample_ids ? sample_ids[cell] : 0;
        const bool has_sample = 0 <= sample_id && sample_id < sample_count;
        float* inputs = stage_cells(network, values + start * column_count,
                                    int(min(i64(WARP_SIZE), cell_count - start)), column_count);
        const InputSummary summary =
            standardize_cell(network, standardization, has_sample ? sample_id : 0, inputs);
        const bool is_classified = has_sample && !summary.missing_count;
        const bool is_novel =
            check_novelty(network, inputs, summary.squared_norm, is_classified && has_safeguards);

        float hidden[HIDDEN_UNITS];
        compute_hidden_layer(network, inputs, hidden);
        int code = type_codes[evaluate_head(network, hidden, 0, 0).top_output];
        if (!is_classified || is_novel || code == unknown_code) code = PREDICTED_UNKNOWN;
        if (has_sample && summary.missing_count && summary.missing_count < marker_count)
            code = PREDICTED_MISSING_MARKERS;
        if (cell < cell_count) predicted_codes[cell] = code;
    }
}
