"""Checks prelu and prelu_grad."""

from convgrad.capi cimport (
    CONVGRAD_CHANNELS_LAST, CONVGRAD_PRELU_ALL, CONVGRAD_PRELU_AUTO, CONVGRAD_PRELU_CHANNEL, CONVGRAD_PRELU_ELEMENT,
    CONVGRAD_VALUE_ERROR, convgrad_default_prelu_options,
)
from convgrad._core.call cimport (
    OPTIONAL, READ, WRITE, OperandList, allow_in_place, begin_operands, expect_no_overlap, take,
)
from convgrad._core.problem cimport PRELU_ALL, PRELU_CHANNEL, PRELU_ELEMENT, View
from convgrad._core.status cimport expect_choice, read_struct, refuse, shape_text
from convgrad._core.tensor cimport Operand, expect_float, expect_shape, expect_sum_type_of, expect_type_of, has_shape


cdef void drop_first_axis(View* view) noexcept nogil:
    cdef int axis
    if not view.present:
        return
    view.rank -= 1
    for axis in range(view.rank):
        view.shape[axis] = view.shape[axis + 1]
        view.step[axis] = view.step[axis + 1]


cdef void resolve_channel_mode(Verdict* verdict, const Operand* alpha, PreluProblem* problem) noexcept nogil:
    cdef const View* x = &problem.x
    problem.mode = PRELU_CHANNEL
    if x.rank < 2:
        refuse(verdict, CONVGRAD_VALUE_ERROR, 'x has shape %s; expected at least 2 axes in mode "channel"',
               shape_text(x.rank, x.shape).chars)
    elif alpha.elements != x.shape[problem.channel_axis]:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "alpha has shape %s; expected %lld elements, one per channel on axis %d of x, which has shape %s",
               shape_text(alpha.view.rank, alpha.view.shape).chars, x.shape[problem.channel_axis],
               problem.channel_axis, shape_text(x.rank, x.shape).chars)


cdef void resolve_element_mode(Verdict* verdict, const Operand* alpha, PreluProblem* problem) noexcept nogil:
    cdef const View* x = &problem.x
    problem.mode = PRELU_ELEMENT
    if x.rank < 1:
        refuse(verdict, CONVGRAD_VALUE_ERROR, 'x has shape (); expected at least 1 axis in mode "element"')
        return
    if alpha.view.rank == x.rank and alpha.view.shape[0] == 1:
        drop_first_axis(&problem.alpha)
        drop_first_axis(&problem.dalpha)
    if not has_shape(&problem.alpha, x.rank - 1, &x.shape[1]):
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               'alpha has shape %s; expected x.shape[1:], which is %s, or that after a 1, in mode "element"',
               shape_text(alpha.view.rank, alpha.view.shape).chars, shape_text(x.rank - 1, &x.shape[1]).chars)


cdef void resolve_mode(
    Verdict* verdict, const Operand* alpha, const convgrad_prelu_options* options, PreluProblem* problem
) noexcept nogil:
    cdef bint choosing = options.mode == CONVGRAD_PRELU_AUTO
    problem.channel_axis = problem.x.rank - 1 if options.layout == CONVGRAD_CHANNELS_LAST else 1
    if options.mode == CONVGRAD_PRELU_ALL or (choosing and alpha.elements == 1):
        problem.mode = PRELU_ALL
        if alpha.elements != 1:
            refuse(verdict, CONVGRAD_VALUE_ERROR, 'alpha has shape %s; expected one element in mode "all"',
                   shape_text(alpha.view.rank, alpha.view.shape).chars)
    elif options.mode == CONVGRAD_PRELU_CHANNEL or (choosing and alpha.view.rank == 1):
        resolve_channel_mode(verdict, alpha, problem)
    elif options.mode == CONVGRAD_PRELU_ELEMENT:
        resolve_element_mode(verdict, alpha, problem)
    else:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               'alpha has shape %s; expected one element or one axis, unless mode is given as "channel" or "element"',
               shape_text(alpha.view.rank, alpha.view.shape).chars)


cdef void check_prelu(
    Verdict* verdict, bint backward, const convgrad_tensor* x, const convgrad_tensor* alpha, const convgrad_tensor* dy,
    const convgrad_tensor* y_or_dx, const convgrad_tensor* dalpha, const convgrad_prelu_options* given,
    PreluProblem* problem,
) noexcept nogil:
    cdef OperandList call
    begin_operands(&call, verdict)
    cdef Operand* source = take(&call, "x", x, READ)
    cdef Operand* slopes = take(&call, "alpha", alpha, READ)
    cdef Operand* upstream = take(&call, "dy", dy, READ if backward else OPTIONAL)
    cdef Operand* result = (
        take(&call, 'out for "x"', y_or_dx, WRITE | OPTIONAL) if backward else take(&call, "out", y_or_dx, WRITE)
    )
    cdef Operand* slopes_grad = take(&call, 'out for "alpha"', dalpha, WRITE | OPTIONAL)
    cdef convgrad_prelu_options options = convgrad_default_prelu_options()
    read_struct(verdict, "options", given, &options, sizeof(options))
    expect_choice(verdict, "mode", options.mode, CONVGRAD_PRELU_ELEMENT)
    expect_choice(verdict, "layout", options.layout, CONVGRAD_CHANNELS_LAST)
    if options.accumulate and not backward:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "accumulate is set; expected 0, as prelu only overwrites")
    expect_shape(verdict, upstream, source.view.rank, source.view.shape, "that of x")
    expect_shape(verdict, result, source.view.rank, source.view.shape, "that of x")
    expect_shape(verdict, slopes_grad, slopes.view.rank, slopes.view.shape, "that of alpha")
    expect_float(verdict, source)
    expect_float(verdict, slopes)
    expect_type_of(verdict, upstream, source)
    expect_type_of(verdict, result, source)
    expect_sum_type_of(verdict, slopes_grad, source)
    if verdict.status:
        return

    problem.x = source.view
    problem.alpha = slopes.view
    problem.dy = upstream.view
    problem.result = result.view
    problem.dalpha = slopes_grad.view
    problem.accumulate = options.accumulate != 0
    resolve_mode(verdict, slopes, &options, problem)
    allow_in_place(result, source)
    allow_in_place(result, upstream)
    expect_no_overlap(&call)
