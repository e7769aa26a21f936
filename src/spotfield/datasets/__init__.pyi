from ._ca1 import ca1 as ca1
from ._ca1 import ca1_reference as ca1_reference
from ._simulate import simulate as simulate
