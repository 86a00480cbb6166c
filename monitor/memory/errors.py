"""Why an estimate could not be made."""


class EstimateError(RuntimeError):
    """The step cannot be traced, or the plan does not suit the model. The message says what to do."""
