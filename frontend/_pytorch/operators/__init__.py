"""The translations of ATen's ops. Importing a file enters its own in the table."""

from gradkiln._pytorch.operators import pointwise as pointwise
from gradkiln._pytorch.operators.record import OPERATORS as OPERATORS
