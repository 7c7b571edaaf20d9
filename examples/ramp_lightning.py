"""The strength schedule of ramp.py as a Lightning callback. Requires lightning."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from momentpool import convert, set_strength


class StrengthRamp(lightning.Callback):
    """Increases the strength linearly from 0 to `final_strength` over the first `ramp_fraction` of training.

    It reads the trainer's global step, so a resumed run continues the schedule.
    """

    def __init__(self, final_strength, ramp_fraction):
        self.final_strength = final_strength
        self.ramp_fraction = ramp_fraction

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        progress = trainer.global_step / trainer.estimated_stepping_batches
        set_strength(pl_module, self.final_strength * min(progress / self.ramp_fraction, 1))


class Classifier(lightning.LightningModule):
    """A small CNN that is converted in the constructor, so that `load_from_checkpoint` converts it too."""

    def __init__(self):
        super().__init__()
        model = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 6 * 6, 2)
        )
        self.model = convert(model, strength=0)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self.model(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def generate_bar_images(image_count):
    """Return noisy images of one bar, and their labels: 0 for horizontal, 1 for vertical."""
    images = torch.randn(image_count, 1, 12, 12) / 4
    labels = torch.randint(2, (image_count,))
    rows = torch.randint(12, (image_count,))
    images[torch.arange(image_count), 0, rows] += 1
    is_vertical = labels.view(-1, 1, 1, 1) == 1
    return torch.where(is_vertical, images.mT, images), labels


torch.manual_seed(0)
ramp = StrengthRamp(final_strength=0.5, ramp_fraction=0.5)
trainer = lightning.Trainer(max_epochs=2, callbacks=[ramp], devices=1, logger=False)
classifier = Classifier()
train_dataset = TensorDataset(*generate_bar_images(6400))
trainer.fit(classifier, DataLoader(train_dataset, batch_size=64, shuffle=True))

restored_classifier = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
model = restored_classifier.model.cpu().eval()
images, labels = generate_bar_images(1000)
with torch.no_grad():
    predictions = model(images).argmax(dim=1)
error = (predictions != labels).float().mean()
print(f"strength {model[2].strength}, test error: {error:.1%}")
