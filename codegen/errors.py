"""The one error that the generator reports to its user."""

from os import PathLike


class SourceError(Exception):
    """An input that cannot be used, with the place where it goes wrong."""

    def __init__(self, file: str | PathLike[str], line: int, message: str) -> None:
        super().__init__(f"{file}:{line}: {message}")
