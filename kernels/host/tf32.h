#pragma once

#include <cstdint>
#include <cstring>

namespace emulator {
// What tensor cores keep of an f32 in the mode TF32: 10 bits of its fraction.
inline float to_tf32(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    if (value == value) bits &= ~0x1fffu;
    return memcpy(&value, &bits, 4), value;
}
}  // namespace emulator
