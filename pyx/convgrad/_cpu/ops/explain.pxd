from convgrad._core.problem cimport ConvGradProblem


cdef list describe_plans(const ConvGradProblem* problem)
