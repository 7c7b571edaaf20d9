"""Start from max pooling, and increase the strength linearly to 0.5 over the first half of training."""

import torch
import torch.nn.functional as F
from torch import nn

from momentpool import convert, set_strength

STEP_COUNT = 200
RAMP_STEP_COUNT = STEP_COUNT // 2
FINAL_STRENGTH = 0.5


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
model = convert(model, strength=0)  # at strength 0, the outputs are exactly those of max pooling

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(STEP_COUNT):
    set_strength(model, FINAL_STRENGTH * min(step / RAMP_STEP_COUNT, 1))
    images, labels = generate_bar_images(64)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()

model.eval()
images, labels = generate_bar_images(1000)
with torch.no_grad():
    predictions = model(images).argmax(dim=1)
error = (predictions != labels).float().mean()
print(f"strength {model[2].strength}, test error: {error:.1%}")
