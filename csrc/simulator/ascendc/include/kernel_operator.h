// Ascend C for the host compiler. These headers only pass each call on to the simulator's library,
// which keeps kernels quick to compile. docs/write/ascendc.md lists what is here.
#pragma once
#pragma GCC system_header

#include "ascend_sim/copy_api.h"
#include "ascend_sim/cube_api.h"
#include "ascend_sim/debug_api.h"
#include "ascend_sim/launch.h"
#include "ascend_sim/mx_api.h"
#include "ascend_sim/queue_api.h"
#include "ascend_sim/rearrange_api.h"
#include "ascend_sim/reduce_api.h"
#include "ascend_sim/scalar_api.h"
#include "ascend_sim/select_api.h"
#include "ascend_sim/sync_api.h"
#include "ascend_sim/unsupported.h"
#include "ascend_sim/vector_api.h"
