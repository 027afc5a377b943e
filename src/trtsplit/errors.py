"""The errors that trtsplit raises on purpose. Each message names the cause and, if known, the fix."""


class TrtsplitError(Exception):
    """Base of every error below."""


class SettingsError(TrtsplitError, ValueError):
    """A setting is unknown, malformed, or contradicts another."""


class ModelError(TrtsplitError, ValueError):
    """A model can't be found, read, exported or called with these inputs."""


class PlanError(TrtsplitError, ValueError):
    """A Plan is malformed, or doesn't fit the graph."""


class FolderError(TrtsplitError, ValueError):
    """A saved folder can't be written or loaded."""


class BuildError(TrtsplitError, RuntimeError):
    """TensorRT can't be set up, or an engine can't be built or run."""


class StaleWeightsError(TrtsplitError, RuntimeError):
    """Weights changed after the engines that hold a copy of them were built."""


class MissingExtraError(TrtsplitError, ImportError):
    """An optional dependency is not installed."""


class FullCompilationError(TrtsplitError, AssertionError):
    """``require_full_compilation`` is unmet. An AssertionError, as Torch-TensorRT's is."""


def summary(error: BaseException, limit: int = 300) -> str:
    """The type and first line of somebody else's error, short enough to quote."""
    line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    text = f"{type(error).__name__}: {line}" if line else type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
