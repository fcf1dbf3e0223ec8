"""The hill-climbing paper's two initial architectures, and the baseline classifiers that it is compared with.

Each function takes the numbers of image channels and of logits, and returns a genome with the paper's recipe.
"""

from medsearch_jax.genome import (
    Activation,
    Add,
    BatchNorm,
    Builder,
    Concat,
    Conv,
    Dropout,
    Genome,
    GlobalPool,
    Pool,
    Recipe,
)

PAPER_RECIPE = Recipe(
    optimizer="adam",
    learning_rate=1e-3,
    weight_decay=5e-4,
    batch_size=256,
    flips="horizontal",
    shift=0.1,
    rotation=10.0,
)


def _finish_with_head(build: Builder, x: str, outputs: int) -> Genome:
    build.add(Conv(outputs, kernel=1), build.add(GlobalPool(), x))
    return build.genome(PAPER_RECIPE)


def build_initial_classifier(channels: int, outputs: int, norm: bool) -> Genome:
    """3x3 convolutions of 16, 32 and 64 filters, each pooled, then one of 128. With `norm`, batch norm too."""
    build = Builder(channels)
    x = build.image
    for features in (16, 32, 64):
        x = build.add(Pool(), build.unit(x, features, norm=norm, bias=True))
    return _finish_with_head(build, build.unit(x, 128, norm=norm, bias=True), outputs)


def vgg19(channels: int, outputs: int) -> Genome:
    """Simonyan and Zisserman's configuration E. Its dense layers read a 7x7 grid at any image size."""
    build = Builder(channels)
    x = build.image
    for features, repeats in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
        for _ in range(repeats):
            x = build.unit(x, features, norm=False)
        x = build.add(Pool(), x)
    x = build.add(GlobalPool(grid=7), x)
    for _ in range(2):
        x = build.add(Dropout(), build.unit(x, 4096, kernel=1, norm=False))
    build.add(Conv(outputs, kernel=1), x)
    return build.genome(PAPER_RECIPE.replace(dropout=0.5))


def _add_stem(build: Builder) -> str:
    return build.add(Pool(window=3), build.unit(build.image, 64, kernel=7, stride=2))


def resnet18(channels: int, outputs: int) -> Genome:
    """He et al.'s 18-layer residual network."""
    build = Builder(channels)
    x = _add_stem(build)
    for stage in range(4):
        for stride in (2 if stage else 1, 1):
            branch = build.unit(build.unit(x, 64 << stage, stride=stride), 64 << stage, activation=None)
            if stride > 1:
                x = build.unit(x, 64 << stage, kernel=1, stride=stride, activation=None)
            x = build.add(Activation(), build.add(Add(), x, branch))
    return _finish_with_head(build, x, outputs)


def densenet121(channels: int, outputs: int) -> Genome:
    """Huang et al.'s densely connected network, with a growth rate of 32."""
    build = Builder(channels)

    def add_preactivation(x: str) -> str:
        return build.add(Activation(), build.add(BatchNorm(), x))

    x, width = _add_stem(build), 64
    for stage, layers in enumerate((6, 12, 24, 16)):
        if stage:
            width //= 2
            x = build.add(Pool("average"), build.add(Conv(width, kernel=1, bias=False), add_preactivation(x)))
        for _ in range(layers):
            new_features = build.add(Conv(32, bias=False), build.unit(add_preactivation(x), 128, kernel=1))
            x, width = build.add(Concat(), x, new_features), width + 32
    return _finish_with_head(build, add_preactivation(x), outputs)
