from torch import nn

MUST_EXPORT, RIGHT_OR_REFUSED, MUST_REFUSE = [], [], []


def must_export(trap):
    """It ends verified, and is right at every batch size and range of values."""
    MUST_EXPORT.append(trap)
    return trap


def right_or_refused(trap):
    """It is exported right, or refused with the line marked as blamed. Its rows say which."""
    RIGHT_OR_REFUSED.append(trap)
    return trap


def must_refuse(trap):
    """It is never called verified, and the message says what is the matter with the model."""
    MUST_REFUSE.append(trap)
    return trap


class Trap(nn.Module):
    # The probes and the oracle run batches of many thousands, so the images are small.
    shape = (1, 3, 4, 4)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)


class Large(Trap):
    shape = (1, 3, 16, 16)


class Small(Trap):
    shape = (1, 3, 2, 2)
