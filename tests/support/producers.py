"""Wrappers that offer an array, on either device, through DLPack alone."""


class DLPackOnly:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPackOnly(DLPackOnly):
    """A producer from before DLPack 1.0, which knows no `max_version`."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)
