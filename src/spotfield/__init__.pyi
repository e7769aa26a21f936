from . import datasets as datasets
from . import get as get
from . import io as io
from . import metrics as metrics
from . import pl as pl
from . import pp as pp
from . import tl as tl
from ._settings import settings as settings
