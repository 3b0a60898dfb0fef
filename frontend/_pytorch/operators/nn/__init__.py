"""The ops behind `torch.nn.functional`: as `torch.export` keeps them, and as AOTAutograd gives them, with gradients.

A backward op ignores its `output_mask`. The graph does not read a gradient that was not asked for, so it is dead code.
"""

from gradkiln._pytorch.operators.nn import activations as activations
from gradkiln._pytorch.operators.nn import attention as attention
from gradkiln._pytorch.operators.nn import bags as bags
from gradkiln._pytorch.operators.nn import convolution as convolution
from gradkiln._pytorch.operators.nn import dropout as dropout
from gradkiln._pytorch.operators.nn import embedding as embedding
from gradkiln._pytorch.operators.nn import grids as grids
from gradkiln._pytorch.operators.nn import losses as losses
from gradkiln._pytorch.operators.nn import normalization as normalization
from gradkiln._pytorch.operators.nn import pooling as pooling
from gradkiln._pytorch.operators.nn import recurrent as recurrent
from gradkiln._pytorch.operators.nn import resampling as resampling
