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
