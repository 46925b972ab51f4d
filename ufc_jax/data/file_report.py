"""The report that classifies every file of a data set as used, harmless or unexplained."""

import dataclasses
from collections.abc import Iterable

from ufc_jax.errors import UserError

MAX_LISTED_FILES = 3
IGNORE_ADVICE = "To exclude files, set data.ignore to 'NAME,*.SUFFIX,DIRECTORY'."


@dataclasses.dataclass
class FileCategory:
    count: int = 0
    examples: list[str] = dataclasses.field(default_factory=list)
    advice: str = ""  # The remedy, if these files are an error.


class FileReport(dict[str, FileCategory]):
    """Maps the description of each category of files to its count and first names."""

    def add_files(self, description: str, names: Iterable[str], advice: str = "") -> None:
        """Counts `names` in a category. With `advice`, they make `raise_errors` fail."""
        for name in names:
            category = self.get(description) or self.setdefault(
                description, FileCategory(advice=advice)
            )
            category.count += 1
            if category.count <= MAX_LISTED_FILES:
                category.examples.append(name)

    def merge_record(self, record: dict[str, dict]) -> None:
        """Adds the categories of another report's `to_record`."""
        for description, other in record.items():
            category = self.setdefault(description, FileCategory(advice=other["advice"]))
            category.count += other["count"]
            category.examples = [*category.examples, *other["examples"]][:MAX_LISTED_FILES]

    def to_record(self) -> dict[str, dict]:
        return {description: vars(category) for description, category in self.items()}

    def format_lines(self) -> list[str]:
        """Returns one line of text per category."""
        return [
            f"{category.count:,} {description}: {', '.join(category.examples)}"
            + (", ..." if category.count > MAX_LISTED_FILES else "")
            for description, category in self.items()
        ]

    def raise_errors(self, context: str) -> None:
        """Raises `UnusedFilesError`, beginning with `context`, if any category has advice."""
        pairs = zip(self.format_lines(), self.values(), strict=True)
        if errors := [
            f"- {line}. {category.advice}" for line, category in pairs if category.advice
        ]:
            lines = [f"{context}, but these files are unused or unmatched:", *errors, IGNORE_ADVICE]
            raise UnusedFilesError("\n".join(lines), self)


class UnusedFilesError(UserError):
    """The data has files that could hold images, captions or splits, but were not read."""

    def __init__(self, message: str, file_report: FileReport) -> None:
        # File names may contain surrogates, which cannot be printed.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.file_report = file_report
