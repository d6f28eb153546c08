"""Two quick ways to a record of tensors, for code that runs on every call. A record is a named tuple.

Calling a record's type with keywords takes as long as allocating a tensor. These resolve the names once.
"""

cdef object new_tuple = tuple.__new__  # with no Python frame


cdef class RecordReader:
    """A function from a tuple of values to a record of them. `names` has the field of each value, or None to skip it.

    Values beyond the names are skipped too, and fields that are not named are None.
    """

    cdef object record_type
    cdef list sources  # for each field, the index of its value, or None

    def __init__(self, record_type, names):
        given = [name for name in names if name is not None]
        if len(set(given)) != len(given) or not set(given) <= set(record_type._fields):
            raise AssertionError(f"the names are {given}; expected fields of {record_type.__name__}, each once")
        self.record_type = record_type
        self.sources = [names.index(field) if field in given else None for field in record_type._fields]

    def __call__(self, values):
        return new_tuple(self.record_type, [None if index is None else values[index] for index in self.sources])


cdef class WithNewResults:
    """A kernel as a function that returns its results. `allocators` has a function for each field that is not None.

    They are called in their order there.
    """

    cdef object kernel, result_type
    cdef list allocators
    cdef Py_ssize_t field_count

    def __init__(self, kernel, result_type, dict allocators):
        self.kernel, self.result_type, self.field_count = kernel, result_type, len(result_type._fields)
        self.allocators = [(result_type._fields.index(field), allocate) for field, allocate in allocators.items()]

    def __call__(self, inputs):
        cdef list tensors = [None] * self.field_count
        for index, allocate in self.allocators:
            tensors[index] = allocate()
        results = new_tuple(self.result_type, tensors)
        self.kernel(inputs, results)
        return results
