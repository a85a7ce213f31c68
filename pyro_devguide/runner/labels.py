"""Which of the model's dimensions the data's labels describe."""

from pyro_devguide.model.survey import Survey
from pyro_devguide.runner.data.arguments import ModelInputs
from pyro_devguide.runner.messages import RunError, note, quoted, suggestion
from pyro_devguide.runner.schema import Config


def label_dimensions(
    config: Config, survey: Survey, data: ModelInputs
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Attach categories, column names and row labels to the dimensions that they describe."""
    coords: dict[str, list[str]] = {}
    dims: dict[str, list[str]] = {}

    def attach(labels: list[str], target: str, key: str) -> None:
        if target in survey.plate_sizes:
            names, sizes = [target], [survey.plate_sizes[target]]
        elif site := survey.sites.get(target):
            sizes = list(site.shape[len(site.shape) - site.event_dim :])
            names = dims.setdefault(target, [f"{target}_dim_{i}" for i in range(len(sizes))])
        else:
            hint = suggestion(target, [*survey.plate_sizes, *survey.sites])
            raise RunError(f"{key}: the model has no plate or site {quoted(target)}. {hint}")
        fitting = [name for name, size in zip(names, sizes, strict=True) if size == len(labels)]
        if not fitting:
            raise RunError(
                f"{key}: {len(labels):,} labels do not fit {quoted(target)}, of shape {sizes}. "
                "For a site inside a plate, name the plate."
            )
        coords.update(dict.fromkeys(fitting, labels))

    if data.row_labels and config.data.plate:
        attach(data.row_labels, config.data.plate, "data.row_labels")
    for name, labels in data.labels.items():
        spec, key = config.data.columns[name], f"data.columns.{name}.labels"
        targets = spec.labels
        if targets is None and spec.type == "category":
            targets = _evident_plates(name, config, survey, data)
            if not targets:
                note(f"no plate is clearly that of {quoted(name)}. To label results, set {key}.")
        for target in targets or ():
            attach(labels, target, key)
    return coords, dims


def _evident_plates(name: str, config: Config, survey: Survey, data: ModelInputs) -> list[str]:
    """The plate named after a category, or else the only one that has its size to itself."""
    count = len(data.labels[name])
    sized = [
        p for p, size in survey.plate_sizes.items() if size == count and p != config.data.plate
    ]
    source = config.data.columns[name].source or name
    named = [plate for plate in sized if plate in (name, f"{name}s", source, f"{source}s")]
    rivals = sum(len(labels) == count for labels in data.labels.values())
    return named or (sized if len(sized) == rivals == 1 else [])
