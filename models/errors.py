"""The errors that the user can fix. Anything else that is raised is a fault of ours."""


class HoughNetError(Exception):
    """Its message names the cause, and is shown without a traceback."""


class ModelError(HoughNetError):
    """A checkpoint, a bundle or a device is missing, damaged or gives wrong results."""


class DataError(HoughNetError):
    """A data set or a recipe cannot be used."""


class OutputError(HoughNetError):
    """A folder holds files of the user's, which writing to it would replace."""


class InputError(HoughNetError):
    """An image, a clip or an option is at fault. `status` is the HTTP status that says so."""

    status = 422


class UnsupportedMediaError(InputError):
    status = 415


class TooLargeError(InputError):
    status = 413
