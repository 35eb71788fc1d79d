"""The shapes of the parameters of well-known models."""


def gpt2(width=768, layers=12):
    def block():
        for rows, columns in ((1, 3), (1, 1), (1, 4), (4, 1)):
            yield from [(rows * width, columns * width), (columns * width,)]
        yield from [(width,)] * 4

    blocks = [shape for _ in range(layers) for shape in block()]
    return [(50257, width), (1024, width), *blocks, (width,), (width,)]


def resnet(blocks, bottleneck):
    def convolution(inputs, outputs, size):
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for stage, count in enumerate(blocks):
        width = 64 << stage
        outputs = 4 * width if bottleneck else width
        for _ in range(count):
            shapes += convolution(inputs, width, 1 if bottleneck else 3)
            shapes += convolution(width, width, 3)
            shapes += convolution(width, outputs, 1) if bottleneck else []
            shapes += convolution(inputs, outputs, 1) if inputs != outputs else []
            inputs = outputs
    return [*shapes, (1000, inputs), (1000,)]


SHAPES = {
    "1e3": [(25, 40)],
    "1e5": [(250, 400)],
    "1e6": [(1000, 1000)],
    "3e7": [(5000, 6000)],
    "200 × 1,000": [(25, 40)] * 200,
    "500 × 4,096": [(64, 64)] * 500,
    "ResNet-18": resnet((2, 2, 2, 2), bottleneck=False),
    "ResNet-50": resnet((3, 4, 6, 3), bottleneck=True),
    "GPT-2": gpt2(),
}
