"""Judges a dw that was summed in integers. One that fails is summed again in reals.

The pixels of a run share a step, so a large value takes digits from its neighbours. That is harmless where its own
products dominate dw, but not where it meets only zeros, as a fill value does under a masked loss:

    x     1   1   1   9999          the step follows 9999,
    dy    1   1   1   0             which dw knows nothing of

A rounding has a variance of a twelfth of its squared step. So the steps tell the energy of the error, and that is
compared with the energy of the tasks' results. Both are added up in float64, so the number of threads, which changes
the order, could sway only a verdict that hangs on their last digits.
"""

from convgrad._cpu.kernels.simd cimport MAX_QUANTIZED_NORM
from convgrad._cpu.runtime.integers cimport add_buffer
from convgrad._cpu.tensor.strided cimport CHANNEL, WIDTH

# The estimate is 1.4e-4 for random operands. It is more where the products cancel, as they do under a batch norm.
cdef double MAX_RELATIVE_ERROR = 3e-3

# Sums of squares over the entries of one task.
cdef struct Energies:
    double of_error
    double of_result


cdef void plan_integer_check(Plan* plan) noexcept nogil:
    plan.integers.energies_at = add_buffer(&plan.shared_bytes, plan.tasks * sizeof(Energies))


cdef void record_energies(const Worker* worker, const Box* box, int64_t task) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Energies* energies = <Energies*>(worker.shared + plan.integers.energies_at) + task
    cdef int64_t row
    # The roundings of each of the two lines are multiplied by the other line, whose norm is at most so many steps.
    energies.of_error = 2.0 / 12 * MAX_QUANTIZED_NORM * MAX_QUANTIZED_NORM * worker.squared_steps
    energies.of_result = 0
    for row in range(worker.rows):
        energies.of_result += plan.simd.sum_squares(worker.local + plan.sums.at + row * plan.sums.layout.step[WIDTH],
                                                    box.count[CHANNEL])


cdef bint is_rounding_small(const Plan* plan, const char* shared) noexcept nogil:
    cdef const Energies* energies = <const Energies*>(shared + plan.integers.energies_at)
    cdef double of_error = 0, of_result = 0
    cdef int64_t task
    for task in range(plan.tasks):
        of_error += energies[task].of_error
        of_result += energies[task].of_result
    return of_error <= MAX_RELATIVE_ERROR * MAX_RELATIVE_ERROR * of_result
