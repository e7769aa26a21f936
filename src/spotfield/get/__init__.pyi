from ._clusters import markers as markers
from ._clusters import reference_correlations as reference_correlations
from ._clusters import signatures as signatures
from ._composition import domain_composition as domain_composition
from ._composition import type_neighborhoods as type_neighborhoods
from ._input import input_summary as input_summary
