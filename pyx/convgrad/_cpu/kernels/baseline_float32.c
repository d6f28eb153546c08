#define REAL_BYTES 4
#define TABLE baseline_float32
#include "isa_baseline.h"
#include "table.h"
