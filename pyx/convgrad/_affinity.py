"""The cores that the process had before OpenMP loaded. Under ``OMP_PROC_BIND`` that pins the thread to one of them."""

import os

CORES_BEFORE_OPENMP = os.sched_getaffinity(0)
