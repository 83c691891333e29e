"""The base class of the JSON files that Tunewright writes and reads back."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from tunewright.base.errors import InputError, check_format
from tunewright.base.files import write_json
from tunewright.base.secrets import without_secrets


class Record(BaseModel):
    """A stored JSON object with a format version. An earlier version is migrated, a later one refused."""

    model_config = ConfigDict(use_attribute_docstrings=True, validate_by_name=True, serialize_by_alias=True)
    remedy: ClassVar[str] = "Restore it."  # what to do about a damaged file

    format_version: int = 2
    """The version of the format. A subclass sets its own as the default."""

    @classmethod
    def from_version_1(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Turn the values of a version 1 file into today's. An override calls a function of `migrate`."""
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str | Path) -> Self:
        """Validate stored values of any known version, or raise an InputError that names `where`."""
        current = cls.model_fields["format_version"].default
        try:
            if check_format(values, current, where) < current:
                values = cls.from_version_1(dict(values))
            return cls.model_validate({**values, "format_version": current})
        except ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        except (LookupError, TypeError, AttributeError, ValueError) as error:  # from a migration
            cause = repr(error)
        raise InputError(f"{where} is damaged ({cause}). {cls.remedy}")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the record from a file. The file itself is never changed."""
        try:
            values = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}). {cls.remedy}") from error
        return cls.parse(values, path)

    def to_json(self) -> dict[str, Any]:
        """Return the values as they are stored, in which no address has its key or password."""
        values: dict[str, Any] = without_secrets(self.model_dump(mode="json"))
        return values

    def write(self, path: Path) -> None:
        """Write the record to a file, which appears whole or not at all."""
        write_json(path, self.to_json())
