"""The errors that mpexp raises on purpose."""


class MpexpError(Exception):
    """The job could not run. The message gives the value, the rule and the way out, and needs no traceback.

    When the user's own code raised, that exception is the `__cause__`.
    """


class DataError(MpexpError):
    """The data is unusable in any precision."""


class ModelError(MpexpError):
    """The model cannot be built or trained even in float32."""
