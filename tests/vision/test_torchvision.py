"""Transforms and datasets of the real torchvision, traced in this process and in whole jobs."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from lastgood.records.conclusions import BadOperand
from lastgood.records.kinds import Family
from lastgood.replay.tracing.transforms import Tracer
from lastgood.replay.tracing.validity import Validity
from tests.support.jobs import line_of

pytestmark = pytest.mark.vision

CLASSES = BadOperand(family=Family.CLASS_TARGET, values=[], low=0, high=2, ignore=255)
NOTHING_IGNORED = BadOperand(family=Family.CLASS_TARGET, values=[], low=0, high=2, ignore=-100)
MASK = np.zeros((8, 8), np.uint8)
MASK[:2, :4], MASK[5:] = 1, 255
PHOTO = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)


@pytest.fixture
def vision():
    return pytest.importorskip("torchvision")


@pytest.fixture(params=["v1", "v2"])
def steps(vision, request):
    return pytest.importorskip("torchvision.transforms" + ".v2" * (request.param == "v2"))


def to_tensor(steps):
    return (
        steps.Compose([steps.ToImage(), steps.ToDtype(torch.float32, scale=True)])
        if hasattr(steps, "ToImage")
        else steps.ToTensor()
    )


class Pairs:
    def __init__(self, transform, mask=MASK):
        self.transform, self.mask = transform, mask

    def __getitem__(self, index):
        return self.transform(Image.fromarray(PHOTO), Image.fromarray(self.mask))


def made_by(dataset, bounds=None, field=1):
    plain = dataset[0]
    values = np.asarray(plain[field], dtype=float)
    assert Validity(values, bounds).is_field_invalid, "the dataset is meant to be faulty"
    tracer = Tracer(0, Validity(values, bounds))
    with tracer.around(0):
        sample = dataset[0]
    for traced, untraced in zip(sample, plain, strict=True):
        assert type(traced) is type(untraced)
        np.testing.assert_array_equal(np.asarray(traced), np.asarray(untraced))
    assert tracer.problem is None
    return tracer.made_by


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "cat").mkdir()
    Image.fromarray(PHOTO).save(tmp_path / "cat/0.png")
    return tmp_path


@pytest.mark.parametrize("order", ["PILToTensor", "resize, ToTensor", "ToTensor, resize", "PILToTensor, resize"])
def test_names_a_bilinear_resize_of_a_mask_and_not_that_of_its_image(steps, order):
    resize, back = steps.Resize((4, 4)), steps.Lambda(lambda fractions: fractions * 255)
    for_masks = steps.Compose(
        {
            "PILToTensor": [resize, steps.PILToTensor()],
            "resize, ToTensor": [resize, to_tensor(steps), back],
            "ToTensor, resize": [to_tensor(steps), resize, back],
            "PILToTensor, resize": [steps.PILToTensor(), resize],
        }[order]
    )
    for_images = steps.Compose([steps.Resize((4, 4), steps.InterpolationMode.BICUBIC), to_tensor(steps)])
    found = made_by(Pairs(lambda image, mask: (for_images(image), for_masks(mask).squeeze(0).long())), CLASSES)
    assert (found.transform, found.interpolation) == ("Resize", "bilinear")
    assert found.before.values == [0, 1, 255]
    assert found.after.shape[-2:] == [4, 4]
    assert found.after.values != [0, 1, 255]


def test_names_the_scaling_that_turns_a_binary_mask_back_into_255(steps):
    convert, binary = to_tensor(steps), np.where(MASK == 255, 255, 0).astype(np.uint8)
    found = made_by(Pairs(lambda image, mask: (convert(image), (convert(mask) * 255).long()), binary), NOTHING_IGNORED)
    assert (found.op, found.before.values, found.after.values) == ("mul", [0, 1], [0, 255])
    assert "* 255" in found.code


def test_names_nothing_when_the_mask_was_stored_with_the_value(steps):
    convert = steps.Compose([steps.Resize((4, 4), steps.InterpolationMode.NEAREST), to_tensor(steps)])
    assert made_by(Pairs(lambda image, mask: (convert(image), (convert(mask) * 255).long())), NOTHING_IGNORED) is None


def test_names_normalize_with_a_vanishing_deviation(vision, steps, folder):
    """torchvision refuses an exact zero by itself."""
    normalize = steps.Normalize([0.5] * 3, [0.2, 1e-42, 0.2])
    transform = steps.Compose([steps.Resize(6), to_tensor(steps), normalize, steps.CenterCrop(4)])
    found = made_by(vision.datasets.ImageFolder(folder, transform), field=0)
    assert (found.transform, found.op, found.file) == ("Normalize", "div_", None)
    assert (found.before.non_finite, found.after.non_finite) == (0, 36)


def test_names_a_lambda_and_its_line_after_a_harmless_one(vision, steps, folder):
    harmless = steps.Lambda(lambda image: image.log().clamp(min=-5))
    harmful = steps.Lambda(lambda image: image.sqrt())
    transform = steps.Compose([to_tensor(steps), harmless, harmful, steps.RandomHorizontalFlip(p=1)])
    found = made_by(vision.datasets.ImageFolder(folder, transform), field=0)
    assert (found.transform, found.op, found.file) == ("Lambda", "sqrt", __file__)
    assert found.code.startswith("harmful =")


def test_names_a_target_transform(vision, folder):
    found = made_by(vision.datasets.ImageFolder(folder, target_transform=lambda label: label - 1), CLASSES)
    assert (found.before.values, found.after.values) == ([0], [-1])
    assert "label - 1" in found.code


def test_names_nothing_for_a_class_number_from_the_folders(vision, folder):
    dataset = vision.datasets.ImageFolder(folder, vision.transforms.ToTensor(), lambda label: torch.tensor(label))
    dataset.samples = [(dataset.samples[0][0], 3)]
    assert made_by(dataset, CLASSES) is None


def test_tv_tensors(vision):
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    def pairs(kind, *steps):
        transform = v2.Compose([v2.Resize((4, 4)), *steps])
        return Pairs(lambda image, mask: transform(tv_tensors.Image(image), kind(mask)))

    mistaken = made_by(pairs(tv_tensors.Image, v2.RandomHorizontalFlip(p=1)), CLASSES)
    assert (mistaken.transform, mistaken.interpolation) == ("Resize", "bilinear")
    padded = made_by(pairs(tv_tensors.Mask, v2.Pad(1, fill={tv_tensors.Mask: 99, "others": 0})), CLASSES)
    assert (padded.transform, padded.after.values) == ("Pad", [0, 1, 99, 255])
    assert made_by(pairs(tv_tensors.Mask), NOTHING_IGNORED) is None


def test_a_job_with_a_hidden_folder_among_its_classes(vision, space):
    script = space.write("""
        import torch
        from torch.utils.data import DataLoader
        from torchvision import datasets, transforms

        train, val = (datasets.ImageFolder(f"data/{split}", transforms.ToTensor()) for split in ("train", "val"))
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, len(train.classes)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for images, labels in DataLoader(train, batch_size=4, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for images, labels in DataLoader(val, batch_size=3):
                torch.nn.functional.cross_entropy(model(images), labels)  # fails
    """)
    for name in ("train/cat", "train/dog", "val/cat", "val/dog"):
        (space.cwd / "data" / name).mkdir(parents=True)
        for number in range(4):
            Image.fromarray(PHOTO + number).save(space.cwd / f"data/{name}/{number}.png")
    hidden = space.cwd / "data/val/.ipynb_checkpoints"
    hidden.mkdir()
    shutil.copy(space.cwd / "data/val/cat/0.png", hidden / "0-checkpoint.png")
    assert space.run(script).returncode == 1
    incident = space.incident()
    assert (incident["verdict"], incident["failure"]["line"]) == ("reproduced", line_of(script))
    assert [(sample["index"], sample["name"]) for sample in incident["samples"]] == [(5, "data/val/dog/0.png")]
    assert ".ipynb_checkpoints in data/val" in incident["advice"][0]
    assert incident["made_by"] is None


def test_a_job_that_resizes_masks_like_images(vision, space):
    script = space.write("""
        import torch
        from PIL import Image
        from torchvision import transforms

        class Masks(torch.utils.data.Dataset):
            transform = transforms.Compose([transforms.Resize((4, 4)), transforms.ToTensor()])

            def __len__(self):
                return 12

            def __getitem__(self, index):
                image = self.transform(Image.open("photo.png"))
                mask = self.transform(Image.open(f"masks/{index}.png"))  # fails
                return image, (mask[0] * 255).long()

        model = torch.nn.Conv2d(3, 3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for images, masks in torch.utils.data.DataLoader(Masks(), batch_size=4, num_workers=1):
            loss = torch.nn.functional.cross_entropy(model(images), masks, ignore_index=255)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """)
    (space.cwd / "masks").mkdir()
    Image.fromarray(PHOTO).save(space.cwd / "photo.png")
    for index in range(12):
        Image.fromarray(MASK if index == 9 else MASK % 255).save(space.cwd / f"masks/{index}.png")
    assert space.run(script).returncode == 1
    incident = space.incident()
    # Every sample reads the photo, so it is no part of this one's name.
    assert [(sample["index"], sample["name"]) for sample in incident["samples"]] == [(9, "masks/9.png")]
    found = incident["made_by"]
    assert (found["transform"], found["interpolation"], found["line"]) == ("Resize", "bilinear", line_of(script))
    assert "nearest-neighbour" in incident["advice"][0]


def test_normalize_is_not_blamed_for_a_label(steps):
    class Labelled:
        prepare = steps.Compose([to_tensor(steps), steps.Normalize([0.45] * 3, [0.22] * 3)])

        def __getitem__(self, index):
            return self.prepare(Image.fromarray(PHOTO)), 2

    assert made_by(Labelled(), BadOperand(family=Family.CLASS_TARGET, values=[], low=0, high=1)) is None
