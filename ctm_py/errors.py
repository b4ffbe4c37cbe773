"""What a launch raises."""


class LaunchError(Exception):
    """The arguments break the kernel's launch contract, or there is nowhere to run it."""


class BrokenContract(LaunchError):
    """Tracing has already shown that these arguments break the contract."""


class NoBackward(LaunchError, NotImplementedError):
    """A gradient reached a call that has no backward."""


class BundleError(LaunchError):
    """A bundle is missing, damaged, or of a newer format."""
