"""Remember the images nearest to their class's mean features.

derpll run --selector examples.own_selector:most_typical
"""

from torch import Tensor

from derpll.selection import Pool, each_class


@each_class
def most_typical(pool: Pool, quota: int) -> Tensor:
    features = pool.describe().features
    return (features - features.mean(0)).norm(dim=1).argsort()[:quota]
