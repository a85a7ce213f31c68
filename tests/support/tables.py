"""Reading a data file as the runner does, for a model of which only the signature matters."""

import torch

from pyro_devguide.runner.data.arguments import load_data
from pyro_devguide.runner.parameters import Keywords
from pyro_devguide.runner.schema import DataSpec


def read(path, content=None, model=lambda x, body_mass, city: None, dtype=torch.float64, **spec):
    """Write ``content``, if given, and read the file. An argument called city is a category."""
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    parameters = Keywords(model)
    columns = {"city": {"type": "category"}} if "city" in parameters.named else {}
    spec = {"file": path, "columns": columns} | spec
    return load_data(DataSpec.model_validate(spec), parameters, dtype)
