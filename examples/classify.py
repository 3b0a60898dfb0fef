"""Names what a picture shows, with ResNet-18: `python examples/classify.py cat.jpg`. Needs the `examples` extra."""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn

REPOSITORY = "timm/resnet18.a1_in1k"
# That repository has no names for ImageNet's classes, and this one's configuration has.
NAMES = "microsoft/resnet-50"


class Block(nn.Module):
    """Two convolutions beside a shortcut."""

    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        """Add the convolutions' result to the shortcut's."""
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """The network, with the parameter names of the published weights."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        """Return the logits of a batch of pictures."""
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained():
    """Return the compiled model."""
    model = ResNet18()
    model.load_state_dict(gk.load(hf_hub_download(REPOSITORY, "model.safetensors")))
    return gk.compile(model.eval().requires_grad_(False), freeze=True)


def batch_of(picture):
    """Crop and scale a picture as the model was trained."""
    square = ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (224, 224), bleed=0.025)
    pixels = (gk.tensor(np.asarray(square)) / 255 - gk.tensor([0.485, 0.456, 0.406])) / gk.tensor([0.229, 0.224, 0.225])
    return pixels.permute(2, 0, 1)[None].contiguous()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", help="without one, a drawing of the Mandelbrot set")
    path = parser.parse_args().picture
    picture = Image.open(path) if path else Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50)
    names = json.loads(Path(hf_hub_download(NAMES, "config.json")).read_bytes())["id2label"]
    chances, classes = pretrained()(batch_of(picture))[0].softmax(0).topk(5)
    for chance, number in zip(chances.tolist(), classes.tolist(), strict=True):
        print(f"{chance:6.1%} {names[str(number)]}")
