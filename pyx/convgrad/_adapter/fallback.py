"""How an adapter declines a call."""


class Unsupported(Exception):
    """The framework keeps the call, because convgrad cannot do it exactly or would be slower.

    It is raised before anything is written. Its message is the reason that a report or a log shows.
    """
