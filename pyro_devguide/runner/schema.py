"""The keys of a config. These classes validate it and produce its JSON Schema."""

import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pyro_devguide.runner.messages import quoted, suggestion


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _plural(value: Any) -> Any:
    return f"{value.removesuffix('s')}s" if isinstance(value, str) else value


def _iso_moment(value: Any) -> datetime:
    try:
        return datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"expected a date such as 2024-01-31, not {quoted(value)}") from None


def _date_format(form: str) -> str:
    try:
        datetime.strptime(datetime(2024, 1, 31, tzinfo=UTC).strftime(form), form)
    except (ValueError, re.error):
        pass
    else:
        if "%" in form:
            return form
    raise ValueError(f'expected the codes of strptime, such as "%d/%m/%Y", not {quoted(form)}')


def located(path: Path, folder: Path = Path(), moved_from: Path | None = None) -> Path:
    """A path of the config in ``folder``. One that is gone may have moved along with that."""
    found = (folder / path.expanduser()).resolve()
    if moved_from is None or found.exists() or found.drive != moved_from.drive:
        return found
    followed = (folder / os.path.relpath(found, moved_from)).resolve()
    return followed if followed.exists() else found


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return located(path, **(info.context or {}))


def _locate_code(name: str, info: ValidationInfo) -> str:
    where, _, attribute = name.rpartition(":")
    return f"{_beside_config(Path(where), info)}:{attribute}" if where.endswith(".py") else name


Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_flag)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_not_a_flag)]
Location = Annotated[Path, AfterValidator(_beside_config)]
Code = Annotated[str, AfterValidator(_locate_code)]
Names = Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
Unit = Literal["seconds", "minutes", "hours", "days", "weeks", "months", "years"]
Lines = Annotated[list[Count], BeforeValidator(_as_list, json_schema_input_type=int | list[int])]
Codes = Annotated[
    list[str], BeforeValidator(_as_list, json_schema_input_type=str | float | list[str | float])
]
Locations = Annotated[
    list[Location], BeforeValidator(_as_list, json_schema_input_type=str | list[str])
]


class Section(BaseModel):
    """A mapping in a config."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        ser_json_inf_nan="constants",
    )
    # The key that a bare value stands for: ``guide: AutoNormal`` is ``guide: {name: AutoNormal}``.
    short_for: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            if cls.short_for is None or value is None:
                raise ValueError(f"expected keys and values, not {quoted(value)}")
            return {cls.short_for: value}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value if cls.model_config["extra"] == "forbid" else ():
            if key not in known:
                raise ValueError(f"unknown key {quoted(key)}. {suggestion(key, known)}")
        return value

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        schema = handler(core_schema)
        if cls.short_for is None:
            return schema
        short_form = handler.resolve_ref_schema(schema)["properties"][cls.short_for]
        return {"anyOf": [short_form, schema]}


class Component(Section):
    """A function or class. Keys other than ``name`` are its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    short_for = "name"

    name: Code
    """A built-in name, file.py:name relative to the config, or package.module:name."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ColumnSpec(Section):
    """How one argument of the model is made from the data."""

    short_for = "from"

    source: str | Annotated[list[str], Field(min_length=1)] | None = Field(
        default=None, alias="from"
    )
    """A column, or a list of columns to gather into a matrix. By default, the argument's name."""
    occurrence: Count | None = None
    """Where several columns have that name, which one, counting from 1 at the left."""
    type: Literal["float", "int", "bool", "category", "date"] | None = None
    """By default float, or int if it holds whole numbers and the model needs them as integers."""
    levels: list[str] | None = None
    """The categories, in the order of their codes. By default all that occur, sorted."""
    count: str | None = None
    """Another argument of the model, which receives the number of categories."""
    labels: Names | None = None
    """Plates or sites to label with the categories, or with the matrix's column names."""
    unit: Annotated[Unit, BeforeValidator(_plural)] | None = None
    """What dates are counted in. By default, days."""
    origin: Annotated[datetime, BeforeValidator(_iso_moment)] | None = None
    """The date that counts as 0, such as 2024-01-31. By default, the earliest in the data."""
    format: Annotated[str, AfterValidator(_date_format)] | None = None
    """How dates are spelt, in the codes of strptime, such as "%d/%m/%Y". Detected by default."""

    @model_validator(mode="after")
    def _check_type(self) -> "ColumnSpec":
        if self.type != "date" and (self.unit or self.origin or self.format):
            raise ValueError("unit, origin and format need `type: date`")
        if self.type != "category" and (self.levels is not None or self.count):
            raise ValueError("levels and count need `type: category`")
        if self.type == "category" and isinstance(self.source, list):
            raise ValueError("a category comes from one column, not from a list")
        if self.levels and len(set(self.levels)) < len(self.levels):
            raise ValueError("a level is listed twice")
        return self


class LimitsSpec(Section):
    """How much each data file may hold."""

    rows: Count = 50_000_000
    """Rows of a table, or of an array."""
    columns: Count = 100_000
    """Columns of a table, or arrays in an archive."""
    megabytes: Count | None = None
    """The unpacked size. By default 100 times the file's, but from 100 to 4,000."""


class DataSpec(Section):
    """Where the model's arguments come from."""

    short_for = "file"

    file: Locations = []
    """One file or several: CSV or other delimited text, xlsx, Parquet, JSON, .npz or .npy."""
    values: dict[str, Any] = {}
    """Arguments written out here. Lists become tensors."""
    function: Component | None = None
    """A function that returns a dict or a DataFrame of columns."""
    columns: dict[str, ColumnSpec] = {}
    """For each argument that is not simply the column of its name, how to make it."""
    plate: str | None = None
    """The model's plate that runs over the rows."""
    row_labels: str | None = None
    """A column whose values label that plate in the results."""
    missing: Literal["error", "drop", "keep"] = "error"
    """On a missing value: stop, drop its row, or pass NaN to the model."""
    missing_values: Codes = []
    """Further codes for a missing value, such as -99.99."""
    separator: Annotated[str, Field(pattern=r"^[\t -!#-~]$")] | None = None
    """The character between fields. Detected by default."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Detected by default."""
    encoding: str | None = None
    """The encoding of text files. By default UTF-8, UTF-16 or Windows-1252, as detected."""
    header_line: Count | None = None
    """The line that holds the column names. Detected by default."""
    skip_lines: Lines = []
    """Lines of a text file or rows of a sheet to pass over, such as a row of units. From 1."""
    comments: bool | None = None
    """Whether lines that start with # are passed over. By default, where that is plain to see."""
    merged_cells: bool = True
    """Whether each of a workbook's merged cells holds their value, and not only the first."""
    sheet: str | None = None
    """The workbook's sheet. By default, the one that has the model's columns."""
    limits: LimitsSpec = LimitsSpec()

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown encoding {quoted(encoding)}") from None
        return encoding

    @model_validator(mode="after")
    def _check_combinations(self) -> "DataSpec":
        if self.row_labels and not self.plate:
            raise ValueError("row_labels needs `plate`, the model's plate that runs over the rows")
        if self.header_line in self.skip_lines:
            raise ValueError(f"line {self.header_line} is both header_line and among skip_lines")
        return self


class FitSpec(Section):
    """How long to train, and on what."""

    steps: Count | None = None
    """Take exactly this many steps. By default, stop on convergence."""
    max_steps: Count | None = None
    """Stop here even if the fit has not converged."""
    batch_size: Count | None = None
    """Rows of data.plate in each step. By default, all."""
    particles: Count | None = None
    """Draws from the guide in each step. By default, chosen by the fit."""
    refine: bool | Literal["auto"] = "auto"
    """Whether to go on with MCMC: true, false, or auto for when the guide fails its checks."""
    chains: Count | None = None
    """How many chains to run. This and the next two each ask for MCMC. By default, 8."""
    draws: Count | None = None
    """Draws of all the chains together. By default, enough to pass the checks."""
    target_accept: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The acceptance rate that the chains aim at. By default it rises after a divergence."""
    init: dict[str, Any] | None = None
    """Values of some latent sites, from which the search for a start sets out first."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. By default, one is written every ten seconds."""


class Config(Section):
    """One run of pyro-devguide, or a sweep of runs."""

    model: Component
    """The Pyro model: a function, or a class to construct."""
    data: DataSpec = DataSpec()
    guide: Component | None = None
    """An autoguide or a guide of your own. By default, chosen from the size of the model."""
    elbo: Component | None = None
    """The loss, such as TraceEnum_ELBO. By default, chosen from the model's sites."""
    optimizer: Component | None = None
    """An optimiser of pyro.optim. By default, Adam with a rate that adapts."""
    fit: FitSpec = FitSpec()
    device: str = "auto"
    """A torch device, or auto for a CUDA GPU where there is one and the CPU otherwise."""
    dtype: Literal["float32", "float64", "float16", "bfloat16"] = "float32"
    """The dtype of floating-point data, which the guide follows."""
    seed: Seed = 0
    """Seeds the model's construction, the fit and the draws."""
    draws: Annotated[Count, Field(ge=2)] = 1000
    """Posterior draws to store and summarise."""
    output: Location | None = None
    """The run folder. By default, runs/<the config's name> beside the config."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Values to try for any keys, such as seed or guide.rank. Every combination is run."""
    record: dict[str, Any] | None = Field(default=None, exclude=True)
    """Versions and hashes, as written to a run folder. They do not affect a new run."""

    @model_validator(mode="after")
    def _check_combinations(self) -> "Config":
        if self.fit.particles and self.elbo:
            raise ValueError("fit.particles is for the default ELBO. Set elbo.num_particles")
        if self.fit.batch_size and not self.data.plate:
            raise ValueError("fit.batch_size needs data.plate, the plate that runs over the rows")
        return self

    @property
    def folder(self) -> Path:
        """The run folder."""
        return self.output or Path("runs").resolve()

    def resolved(self) -> dict[str, Any]:
        """Plain data that is itself a valid config, with every default and absolute paths."""
        return self.model_dump(mode="json", by_alias=True)
