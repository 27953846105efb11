from torch import nn


class Net(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.act = nn.Hardswish()
        self.head = nn.Linear(8, classes)

    def forward(self, images, scale=1.0):
        return self.head(self.act(self.conv(images)).mean((2, 3))) * scale
