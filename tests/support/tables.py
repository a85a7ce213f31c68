"""Reading a data file as the runner does, for a model of which only the signature matters."""

import io

import pandas as pd
import torch

from pyro_devguide.runner.data.arguments import load_data
from pyro_devguide.runner.parameters import Keywords
from pyro_devguide.runner.schema import DataSpec

CLEAN = "x,body_mass,city\n1.5,1200.25,Zürich\n-2,3400.5,Genève\n0.125,17,Zürich\n"
FRAME = pd.read_csv(io.StringIO(CLEAN))


def assert_clean(data):
    values = {name: value.tolist() for name, value in data.arguments.items()}
    assert values == {"x": [1.5, -2, 0.125], "body_mass": [1200.25, 3400.5, 17], "city": [1, 0, 1]}
    assert data.labels == {"city": ["Genève", "Zürich"]}


def read(path, content=None, model=lambda x, body_mass, city: None, dtype=torch.float64, **spec):
    """Write ``content``, if given, and read the file. An argument called city is a category."""
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    parameters = Keywords(model)
    columns = {"city": {"type": "category"}} if "city" in parameters.named else {}
    spec = {"file": path, "columns": columns} | spec
    return load_data(DataSpec.model_validate(spec), parameters, dtype)
