// The inner loop of every search: scores a warp's tile of cells against 32 references, in registers.
//
// A warp is 8 quads of 4 lanes. Each quad has QUAD_ROWS cells (8, or 2 if shared memory is insufficient),
// and each of its lanes scores them against 8 references: 64 sums from four 16-byte loads per marker. Warps
// are independent, so one warp's loads overlap with the others' arithmetic.

constexpr int TILE_SIZE = 8 * QUAD_ROWS;   // cells per warp
constexpr int TILE_PITCH = TILE_SIZE + 4;  // floats per marker of a tile; the padding avoids bank conflicts
constexpr int GROUP_SIZE = 16;             // references are packed as [group][marker][GROUP_SIZE]
constexpr int VECTOR_WIDTH = QUAD_ROWS < 4 ? QUAD_ROWS : 4;  // adjacent cells per load

DEVICE int get_quad_index() { return get_lane_index() / 4; }
DEVICE int get_quad_lane() { return get_lane_index() % 4; }

// Returns the slot (index in the tile) of this quad's cell `row`.
DEVICE int get_tile_slot(int row) {
    return row / VECTOR_WIDTH * 8 * VECTOR_WIDTH + get_quad_index() * VECTOR_WIDTH + row % VECTOR_WIDTH;
}

// Returns the index, within two groups, of the reference for this lane's score `column`. It increases
// with `column`.
DEVICE int get_reference_index(int column) {
    return column / 4 * GROUP_SIZE + get_quad_lane() * 4 + column % 4;
}

// Each load of a warp covers 8 markers of 4 cells: complete sectors of global memory, and 32 different
// banks of the tile.
constexpr int LOADS_PER_MARKER = TILE_SIZE / 4;
DEVICE int get_load_slot(int load) { return 4 * load + get_lane_index() / 8; }
DEVICE int get_first_load_marker() { return get_lane_index() % 8; }

// Fills `tile` ([marker][TILE_PITCH]) with transform(value, slot, marker) of the cell at each
// get_offset(slot).
template <class GetOffset, class Transform>
DEVICE void stage_tile(float* tile, const float* __restrict__ cells, int n_markers, GetOffset get_offset,
                       Transform transform) {
    const float* sources[LOADS_PER_MARKER];
#pragma unroll
    for (int load = 0; load < LOADS_PER_MARKER; ++load)
        sources[load] = cells + get_offset(get_load_slot(load));
    __syncwarp();
#pragma unroll 1
    for (int marker = get_first_load_marker(); marker < n_markers; marker += 8) {
        float values[LOADS_PER_MARKER];  // all loads are issued before the first store
#pragma unroll
        for (int load = 0; load < LOADS_PER_MARKER; ++load)
            values[load] = transform(sources[load][marker], get_load_slot(load), marker);
#pragma unroll
        for (int load = 0; load < LOADS_PER_MARKER; ++load)
            tile[marker * TILE_PITCH + get_load_slot(load)] = values[load];
    }
    __syncwarp();
}

DEVICE void unpack_float4(float* values, const float* source) {
    const float4 vector = load_float4(source);
    values[0] = vector.x, values[1] = vector.y, values[2] = vector.z, values[3] = vector.w;
}

// Accumulates every marker into the `scores` of COLUMNS / 4 groups, which are `group_stride` floats apart.
template <Reduction REDUCTION, int COLUMNS>
DEVICE void add_markers(float (&scores)[QUAD_ROWS][COLUMNS], const float* tile, const float* groups,
                        int group_stride, int n_markers) {
    tile += get_tile_slot(0);
    groups += get_reference_index(0);
    // A larger factor would spill registers.
    constexpr int UNROLL_FACTOR = REDUCTION == SUM_PRODUCTS || REDUCTION == SUM_SQUARES ? 4 : 2;
#pragma unroll UNROLL_FACTOR
    for (int marker = 0; marker < n_markers; ++marker, tile += TILE_PITCH, groups += GROUP_SIZE) {
        float values[QUAD_ROWS], references[COLUMNS];
#pragma unroll
        for (int row = 0; row < QUAD_ROWS; row += VECTOR_WIDTH) {
            if constexpr (VECTOR_WIDTH == 4) unpack_float4(values + row, tile + 8 * row);
            else values[0] = tile[0], values[1] = tile[1];
        }
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 4)
            unpack_float4(references + column, groups + column / 4 * group_stride);
#pragma unroll
        for (int row = 0; row < QUAD_ROWS; ++row)
#pragma unroll
            for (int column = 0; column < COLUMNS; ++column)
                scores[row][column] =
                    add_marker<REDUCTION>(scores[row][column], values[row], references[column]);
    }
}
