"""Conversions to and from e4m3, which travels as bytes so that cards without the type can hold it too."""

import triton
import triton.language as tl


@triton.jit
def from_fp8(codes, KIND: tl.constexpr, dtype: tl.constexpr):
    if KIND == "e4m3fn":
        levels = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif KIND == "e4m3fnuz":
        levels = codes.to(tl.float8e4b8, bitcast=True).to(tl.float32)
    else:
        # With no fp8 hardware: moved into a float16, the bits mean 1/256 of their value, subnormals included.
        tl.static_assert(KIND == "e4m3fn bytes")
        sign, magnitude = codes.to(tl.int32) & 0x80, codes.to(tl.int32) & 0x7F
        bits = tl.where(magnitude == 0x7F, 0x7E00, sign << 8 | magnitude << 7)  # NaN stays NaN
        levels = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    if levels.dtype != dtype:
        levels = levels.to(tl.float32).to(dtype)
    return levels


@triton.jit
def to_fp8(x):
    """Round float32 to the bytes of the nearest e4m3fn, saturating. It never gives 0x80, which is NaN in fnuz."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # Beside 2^14, a float32's last bit is worth as much as a subnormal's.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(size < 0.015625, subnormal, normal)
    codes |= tl.where((x < 0) & (codes != 0), 0x80, 0)
    return tl.where(x != x, 0x7F, codes).to(tl.uint8)
