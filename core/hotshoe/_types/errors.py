"""Every error that Hotshoe raises on purpose."""


class HotshoeError(Exception):
    """The base class. The message is complete: it names the cause and, where there is one, the cure."""


class ConfigurationError(HotshoeError, ValueError):
    """An engine option is unknown, unsupported or out of range."""


class DeviceError(HotshoeError, RuntimeError):
    """The device that was asked for cannot be used."""


class ModelLoadError(HotshoeError, RuntimeError):
    """A checkpoint is missing, damaged or of a kind that no plugin supports."""


class InsufficientMemoryError(HotshoeError, RuntimeError):
    """What was asked for does not fit on the device. Raised before anything is allocated."""


class InvalidRequestError(HotshoeError, ValueError):
    """A request was refused before it was scheduled.

    `param` names the field at fault and `index` the prompt within a call, where they are known.
    `reason` is the message without that index.
    """

    def __init__(self, reason: str, param: str | None = None, index: int | None = None) -> None:
        super().__init__(reason if index is None else f"prompt {index}: {reason}")
        self.reason = reason
        self.param = param
        self.index = index

    def _about(self, param: str | None, index: int | None = None) -> "InvalidRequestError":
        """Return the same kind of error, naming another field or prompt."""
        renamed = type(self)(self.reason, param, index)
        vars(renamed).update(vars(self), param=param, index=index)
        return renamed


class ContextLengthError(InvalidRequestError):
    """A prompt is too long for the context. Clients that learn this can shorten their conversation."""

    max_model_len: int


class EngineError(HotshoeError, RuntimeError):
    """A request failed while it ran, or the engine is closed."""


class EngineDeadError(EngineError):
    """The engine has ended: it was closed, a worker has died or hung, or the device is lost."""


class GrammarDeadEndError(EngineError):
    """A request's grammar could not be followed to its end. The fault is the request's own, so a retry cannot help."""


class SlowReaderError(EngineError):
    """A stream was ended because its reader had left too many tokens unread."""


def one_line(error: BaseException) -> str:
    """Describe someone else's exception so that it fits inside one of our messages."""
    text = " ".join(str(error).split())
    if isinstance(error, HotshoeError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
