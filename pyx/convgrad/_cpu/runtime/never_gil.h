/* For modules with a prange, none of which calls Python. Under the limited API before Python 3.13, Cython
 * cannot ask whether it holds the GIL, so each prange would take it just to let it go again: a wait behind
 * any busy Python thread, and a deadlock for a C thread that the GIL's holder is joining. */
#define PyGILState_Ensure() PyGILState_UNLOCKED
#define PyEval_SaveThread() NULL
#define PyThreadState_Swap(state) NULL
