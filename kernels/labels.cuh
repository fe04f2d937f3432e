// The constants of backends/labeler.py, and access to its array of type codes. Requires common.cuh.

typedef unsigned char u8;
typedef unsigned short u16;

enum Flag { NO_FLAG, LOW_CONFIDENCE, MISSING_MARKERS, UNNAMED, UNLIKE_TEMPLATE, NO_VALUES, EXCLUDED };

constexpr int SKIPPED = -1;

// Types take two bytes if Excluded, which follows Unknown, does not fit in one.
DEVICE bool has_wide_types(int unknown_code) { return unknown_code + 1 > 0xff; }

DEVICE void store_type(u8* types, int unknown_code, int index, int code) {
    if (has_wide_types(unknown_code)) reinterpret_cast<u16*>(types)[index] = code;
    else types[index] = code;
}

DEVICE int load_type(const u8* types, int unknown_code, int index) {
    return has_wide_types(unknown_code) ? reinterpret_cast<const u16*>(types)[index] : types[index];
}
