"""Import a TensorFlow Datasets dataset into a table, and draw shuffled batches from it.

For the real EuroSAT, the whole import is:

    tw.transform(None, tw.from_tfds("eurosat", split="train"), "eurosat.zarr")

To run without a download, this script builds a small dataset with EuroSAT's features from photographs
that come with scikit-image. It needs `pip install "tilewise[tfds,demo]"`.
"""

import skimage.data
import tensorflow_datasets as tfds
from PIL import Image

import tilewise as tw

PHOTOS = ["astronaut", "chelsea", "coffee"]

# TFDS has no public switch for looking a dataset up in its cloud bucket, which a local one has no use for.
tfds.core.utils.gcs_utils._is_gcs_disabled = True


class PhotoPatches(tfds.core.GeneratorBasedBuilder):
    """64 × 64 patches, labelled with the photograph that they come from."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(64, 64, 3)),
            "label": tfds.features.ClassLabel(names=PHOTOS),
            "filename": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for label in PHOTOS:
            photo = getattr(skimage.data, label)()
            for y in range(0, photo.shape[0] - 63, 64):
                for x in range(0, photo.shape[1] - 63, 64):
                    name = f"{label}_{y}_{x}.png"
                    patch = Image.fromarray(photo[y : y + 64, x : x + 64])
                    yield name, {"image": patch, "label": label, "filename": name}


def main():
    samples = tw.from_tfds(PhotoPatches(data_dir="tensorflow_datasets"), split="train")
    table = tw.transform(None, samples, "patches.zarr", if_exists="replace")
    print(table)

    names = table.schema["label"].names
    batch = table.batches(32, shuffle=True, seed=0)[0].data
    print("A batch:", batch["image"].shape, batch["image"].dtype)
    for label, filename in zip(batch["label"][:4], batch["filename"][:4], strict=True):
        print(f"  {filename} is of class {names[label]}")


if __name__ == "__main__":
    main()
