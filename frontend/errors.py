"""The signals that a graph cannot be compiled or cached, and that a rewrite does not apply."""


class Uncompilable(Exception):
    """The graph must run in eager mode. The message says why."""


class Refused(Exception):
    """A rewrite found what it looks for, but cannot prove that it applies. The message says why."""


class NotCached(Exception):
    """The graph cannot be stored. The message says why."""


class Unseen(Exception):
    """Tracing the graph may depend on something that Dynamo's graph does not show. The message says what."""
