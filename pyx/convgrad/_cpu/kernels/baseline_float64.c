#define REAL_BYTES 8
#define TABLE baseline_float64
#include "isa_baseline.h"
#include "table.h"
