"""The element types that kernels are written for."""

from enum import Enum


class DType(str, Enum):
    """Each has torch's name, its bits, its name in Ascend C and its code in kernels/matmul.h."""

    FLOAT16 = "float16", 16, "half", 1
    BFLOAT16 = "bfloat16", 16, "bfloat16_t", 2
    FLOAT32 = "float32", 32, "float", 3
    INT8 = "int8", 8, "int8_t", 4
    INT32 = "int32", 32, "int32_t", 5
    INT64 = "int64", 64, "int64_t", 6
    FLOAT8_E4M3FN = "float8_e4m3fn", 8, "float8_e4m3_t", 7
    FLOAT8_E5M2 = "float8_e5m2", 8, "float8_e5m2_t", 8
    # MXFP8's scales, which programs also keep as plain bytes. A kernel takes them in pairs.
    FLOAT8_E8M0FNU = "float8_e8m0fnu", 8, "float8_e8m0_t", 9
    UINT8 = "uint8", 8, "uint8_t", 9

    bits: int
    itemsize: int
    cpp_name: str
    abi_code: int

    def __new__(cls, name: str, bits: int = 0, cpp_name: str = "", abi_code: int = 0) -> "DType":
        dtype = str.__new__(cls, name)
        dtype._value_, dtype.bits, dtype.itemsize = name, bits, bits // 8
        dtype.cpp_name, dtype.abi_code = cpp_name, abi_code
        return dtype

    def __repr__(self) -> str:
        return f"DType.{self.name}"  # Generated code evaluates it.


FLOAT_DTYPES = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)
FP8_DTYPES = (DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2)
