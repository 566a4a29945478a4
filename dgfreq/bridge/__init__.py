"""Everything that imports DomainBed: ours inside it, and its algorithms and data inside ours."""


def register() -> None:
    """Add dgfreq's algorithms, datasets, hyperparameters and launcher to DomainBed.

    No name that DomainBed has is replaced, and none of its draws is changed.
    """
    from dgfreq.bridge import outward

    outward.register()
