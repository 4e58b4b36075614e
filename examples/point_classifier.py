"""Train a classifier on annotated points, when images have very different numbers of them.

Points → windows around them → features → a split by image → batches of one size → `partial_fit`.

The images are mosaics of three texture photographs that come with scikit-image, so each point's class is
known. It needs `pip install "tilewise[demo]" scikit-learn`.
"""

import numpy as np
import skimage.data
from sklearn.linear_model import SGDClassifier
from sklearn.preprocessing import StandardScaler

import tilewise as tw

CLASSES = ["brick", "grass", "gravel"]
STRIP, WINDOW, BATCH = 64, 24, 500


def annotated_images():
    """(image, points, labels) for 32 images, each of three strips. No pixel is in two images."""
    rng = np.random.default_rng(0)
    textures = [getattr(skimage.data, name)() for name in CLASSES]
    corners = [(y, x) for y in range(0, 512, 128) for x in range(0, 512, STRIP)]
    for number, (y, x) in enumerate(corners):
        order = rng.permutation(len(CLASSES))
        image = np.hstack([textures[c][y : y + 128, x : x + STRIP] for c in order])
        points = rng.integers(0, image.shape, (10 if number == 0 else rng.integers(100, 600), 2))
        yield image, points, order[points[:, 1] // STRIP]


def features(patches):
    """How much each patch varies, at several distances and in both directions."""
    patches = patches.astype("float32")
    columns = [patches.mean((1, 2)), patches.std((1, 2))]
    for step in (1, 2, 4, 8):
        columns.append(np.abs(patches[:, step:] - patches[:, :-step]).mean((1, 2)))
        columns.append(np.abs(patches[:, :, step:] - patches[:, :, :-step]).mean((1, 2)))
    return np.log1p(np.stack(columns, axis=1))


def load(images):
    """One group of (features, labels) per image. Only one image's are in memory at a time."""
    for image, points, labels in images:
        windows = tw.windows(image, WINDOW, at=points)
        yield np.concatenate([features(batch.data) for batch in windows.batches(256)]), labels


def main():
    images = list(annotated_images())
    sizes = [len(points) for _, points, _ in images]
    parts = tw.split(range(len(images)), {"train": 0.75, "val": 0.25}, sizes=sizes)
    train, val = ([images[i] for i in parts[name]] for name in ("train", "val"))

    scaler, model = StandardScaler(), SGDClassifier(loss="log_loss", average=True, random_state=0)
    for x, _ in tw.rebatch(load(train), BATCH):
        scaler.partial_fit(x)
    for epoch in range(5):
        for x, y in tw.rebatch(load(train), BATCH, shuffle=True, seed=0, epoch=epoch):
            model.partial_fit(scaler.transform(x), y, classes=range(len(CLASSES)))

    right = np.concatenate([model.predict(scaler.transform(x)) == y for x, y in tw.rebatch(load(val), BATCH)])
    print(f"Accuracy on {len(right)} points of {len(val)} unseen images: {right.mean():.1%}")


if __name__ == "__main__":
    main()
