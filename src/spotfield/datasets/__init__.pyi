from ._ca1 import ca1 as ca1
from ._simulate import simulate as simulate
