// Adds one number to many int64 counters, as each layer of a static cache has for its length.
#include "kernel_operator.h"

using Counter = __gm__ int64_t*;

// Only the scalar unit works. It goes past its cache, whose lines may hold other tensors too.
template <class... Counters>
__aicore__ inline void Advance(int64_t step, Counters... counters) {
  const Counter all[] = {counters...};
  for (const Counter counter : all) {
    if (counter) AscendC::WriteGmByPassDCache(counter, AscendC::ReadGmByPassDCache(counter) + step);
  }
}

// A launch's pointers are its parameters, and they cannot be an array.
#define EIGHT(TYPE, x) \
  TYPE x##0, TYPE x##1, TYPE x##2, TYPE x##3, TYPE x##4, TYPE x##5, TYPE x##6, TYPE x##7
#define ALL(TYPE) EIGHT(TYPE, a), EIGHT(TYPE, b), EIGHT(TYPE, c), EIGHT(TYPE, d), EIGHT(TYPE, e)

__global__ __vector__ void advance_counters(int64_t step, ALL(Counter)) { Advance(step, ALL()); }
