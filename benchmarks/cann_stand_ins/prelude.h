// What a sample's host code gets from the device compiler and CANN without asking.
#pragma once

#include <acl/acl.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "kernel_operator.h"

#define aclFloat16ToFloat(bits) AscendSim::Binary16::Widen(bits)
#define aclFloatToFloat16(value) AscendSim::Binary16::Narrow(value)

// CANN's allocations are whole 32-byte blocks, and samples read to the end of the last one.
#define aclrtMalloc(address, bytes, policy) aclrtMalloc(address, ((bytes) + 31) / 32 * 32, policy)
