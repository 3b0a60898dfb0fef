"""The translations of ATen's ops. Importing a file enters its own in the table."""

from gradkiln._pytorch.operators import aliasing as aliasing
from gradkiln._pytorch.operators import checks as checks
from gradkiln._pytorch.operators import copies as copies
from gradkiln._pytorch.operators import creation as creation
from gradkiln._pytorch.operators import distances as distances
from gradkiln._pytorch.operators import grouped_products as grouped_products
from gradkiln._pytorch.operators import indexing as indexing
from gradkiln._pytorch.operators import lists as lists
from gradkiln._pytorch.operators import masks as masks
from gradkiln._pytorch.operators import nn as nn
from gradkiln._pytorch.operators import ordering as ordering
from gradkiln._pytorch.operators import pointwise as pointwise
from gradkiln._pytorch.operators import products as products
from gradkiln._pytorch.operators import random as random
from gradkiln._pytorch.operators import rearranging as rearranging
from gradkiln._pytorch.operators import reductions as reductions
from gradkiln._pytorch.operators import scatter_reductions as scatter_reductions
from gradkiln._pytorch.operators import special as special
from gradkiln._pytorch.operators import triangular as triangular
from gradkiln._pytorch.operators import views as views
from gradkiln._pytorch.operators.record import OPERATORS as OPERATORS
