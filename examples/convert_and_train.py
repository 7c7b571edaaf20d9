"""Replace a model's max pooling with moment pooling, and train it with an unchanged training loop."""

import torch
import torch.nn.functional as F
from torch import nn

from momentpool import convert


def generate_bar_images(image_count):
    """Return noisy images of one bar, and their labels: 0 for horizontal, 1 for vertical."""
    images = torch.randn(image_count, 1, 12, 12) / 4
    labels = torch.randint(2, (image_count,))
    rows = torch.randint(12, (image_count,))
    images[torch.arange(image_count), 0, rows] += 1
    is_vertical = labels.view(-1, 1, 1, 1) == 1
    return torch.where(is_vertical, images.mT, images), labels


torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 6 * 6, 2))
model = convert(model)
print(model)

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(150):
    images, labels = generate_bar_images(64)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)  # in training, each window samples one element
    loss.backward()
    optimizer.step()

model.eval()  # in evaluation, each window returns the expected value of that sample
images, labels = generate_bar_images(1000)
with torch.no_grad():
    predictions = model(images).argmax(dim=1)
error = (predictions != labels).float().mean()
print(f"test error: {error:.1%}")
