"""Points out a script that averages gradients over uneven shares, and never weighs them."""

import warnings


class _Shares:
    #: Those of the batch that the sharded loader has last yielded as plain rows.
    are_uneven = False
    #: Whether the script has weighed any, or has been told to.
    are_minded = False

    def before_averaging(self) -> None:
        if self.are_uneven and not self.are_minded:
            self.are_minded = True
            warnings.warn(
                "This batch's rows do not divide evenly among the ranks, so the plain average of "
                "their gradients is not what one process would compute. Call backward() on "
                "dist.weighted_mean(loss, len(inputs)).",
                stacklevel=1,
            )


SHARES = _Shares()
