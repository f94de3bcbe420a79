"""All that users call on any model."""

from jaxscvi.model.arguments import Lacking
from jaxscvi.model.comparisons import Comparisons
from jaxscvi.model.outputs import Outputs
from jaxscvi.model.queries import Queries
from jaxscvi.model.registry import Registry
from jaxscvi.model.scores import Scores
from jaxscvi.model.storage import Storage
from jaxscvi.model.training import Training
from jaxscvi.support.scvi_tools_names import ATTRIBUTES


class BaseModel(Training, Outputs, Scores, Comparisons, Queries, Storage, Registry):
    """Each base is one group of methods, on the same `State`. A subclass makes its contents."""


for _name, _advice in ATTRIBUTES.items():
    setattr(BaseModel, _name, Lacking(_name, _advice))
